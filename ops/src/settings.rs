//! The `SHMEM_OPS_*` environment variables, which a group reads when it connects.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shmem_cpu::{Elem, Engine};
use shmem_symm::{Retries, WaitPolicy};

/// What runs the calls.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Backend {
    /// Fused where possible.
    Auto,
    /// Chunks of the framework's matmul beside the process group's collectives.
    Pipelined,
    /// The same, one after the other.
    Serial,
    /// The Ascend kernel on a host model of the NPU, for CPU tensors.
    Twin,
}

/// What multiplies tiles on a CPU.
#[derive(Clone, Copy)]
pub enum Isa {
    /// The best for each element type and kind of shape.
    Best,
    /// One of our engines.
    Engine(&'static dyn Engine),
    /// The framework's matmul.
    Torch,
}

impl Isa {
    /// The engine for factors of type `elem` whose M, K and N are `shape`, given the framework's own
    /// matmul if there is one.
    pub fn engine(
        self,
        elem: Elem,
        shape: (usize, usize, usize),
        framework: Option<&dyn Engine>,
    ) -> &dyn Engine {
        match (self, framework) {
            (Self::Engine(engine), _) => engine,
            (Self::Torch, Some(framework)) => framework,
            (Self::Best, Some(framework)) if shmem_cpu::vendor_is_faster(elem, shape) => framework,
            _ => shmem_cpu::engines()[0],
        }
    }
}

/// A group's settings.
#[derive(Clone)]
pub struct Settings {
    /// Staging memory for each rank.
    pub workspace_bytes: usize,
    /// The longest wait for a peer, if not the process group's.
    pub timeout: Option<Duration>,
    /// What multiplies tiles.
    pub isa: Isa,
    /// How many threads are kept free for vector lanes.
    pub comm_threads: usize,
    /// Ranks with the same value share memory.
    pub host: String,
    /// How long to persist with a link to another host that has failed.
    pub retries: Retries,
    /// What runs the calls.
    pub backend: Backend,
    /// Whether an NPU's large puts within a server use the SDMA engine.
    pub npu_sdma: bool,
    /// Whether a row's bits must not depend on the rest of its call.
    pub batch_invariant: bool,
    /// The folder for timelines, if any are wanted.
    pub trace: Option<PathBuf>,
}

impl Settings {
    /// Reads the environment. The error names the variable, its value and what would do.
    pub fn from_env() -> Result<Self, String> {
        Self::parse(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// Reads settings from any source. An empty value counts as none.
    pub fn parse(source: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let reader = Reader(&source);
        let engines = shmem_cpu::engines();
        let names: Vec<_> = engines.iter().map(|engine| engine.name()).chain(["torch"]).collect();
        let isas = format!("one of {} on this CPU", names.join(", "));

        let workspace_bytes =
            reader.read("WORKSPACE_MB", "a whole number of MiB, 1 or more", |text| {
                text.parse::<usize>().ok().filter(|&mib| mib >= 1)?.checked_mul(1 << 20)
            })?;
        let timeout = reader.read("TIMEOUT_S", "a number of seconds above 0", |text| {
            let seconds = text.parse::<f64>().ok().filter(|&seconds| seconds > 0.0)?;
            Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        })?;
        let isa = reader.read("ISA", &isas, |text| match &*text.to_lowercase() {
            "torch" => Some(Isa::Torch),
            name => engines.iter().find(|engine| engine.name() == name).map(|&e| Isa::Engine(e)),
        })?;
        let comm_threads =
            reader.read("COMM_THREADS", "a whole number, 0 or more", |text| text.parse().ok())?;
        let host = reader.read("HOST", "a name", |text| Some(text.to_owned()))?;
        let count =
            reader.read("RETRIES", "a whole number, 0 or more", |text| text.parse().ok())?;
        let interval =
            reader.read("RETRY_INTERVAL_S", "a number of seconds, 0 or more", |text| {
                Duration::try_from_secs_f64(text.parse().ok()?).ok()
            })?;
        let usual = Retries::default();
        let backend =
            reader.read("BACKEND", "auto, pipelined, serial or twin", |text| {
                match &*text.to_lowercase() {
                    "auto" => Some(Backend::Auto),
                    "twin" => Some(Backend::Twin),
                    "pipelined" => Some(Backend::Pipelined),
                    "serial" => Some(Backend::Serial),
                    _ => None,
                }
            })?;
        let npu_sdma = reader.read("NPU_ENGINE", "mte or sdma", |text| {
            ["mte", "sdma"].iter().position(|name| text.eq_ignore_ascii_case(name))
        })?;
        let batch_invariant = reader.read("BATCH_INVARIANT", "0 or 1", |text| {
            ["0", "1"].iter().position(|&digit| text == digit)
        })?;
        let trace = reader.read("TRACE", "a folder", |text| Some(trace_folder(text)))?.flatten();
        if let Some((folder, Err(error))) = trace.as_ref().map(|at| (at, crate::trace::prepare(at)))
        {
            let remedy = "must be a folder that can be written";
            return Err(format!("SHMEM_OPS_TRACE is {folder:?}, but {remedy}: {error}"));
        }
        Ok(Self {
            workspace_bytes: workspace_bytes.unwrap_or(64 << 20),
            timeout,
            isa: isa.unwrap_or(Isa::Best),
            comm_threads: comm_threads.unwrap_or(0),
            host: host.unwrap_or_else(shmem_symm::detect_host),
            retries: Retries {
                count: count.unwrap_or(usual.count),
                interval: interval.unwrap_or(usual.interval),
            },
            backend: backend.unwrap_or(Backend::Auto),
            npu_sdma: npu_sdma == Some(1),
            batch_invariant: batch_invariant == Some(1),
            trace,
        })
    }
}

/// How long a rank with these settings, or with invalid ones, waits for its peers.
pub fn wait_policy(settings: Option<&Settings>, default_timeout: Duration) -> WaitPolicy {
    let timeout = settings.and_then(|settings| settings.timeout).unwrap_or(default_timeout);
    let retries = settings.map(|settings| settings.retries).unwrap_or_default();
    WaitPolicy { retries, ..WaitPolicy::new(timeout) }
}

/// The folder that `SHMEM_OPS_TRACE` names, unless it is a way to say "off".
fn trace_folder(text: &str) -> Option<PathBuf> {
    let is_off = ["0", "false", "off", "no"].contains(&&*text.to_lowercase());
    // No shell expands the tilde in a quoted value, or in a launcher's configuration.
    let in_home = Path::new(text).strip_prefix("~").ok().zip(std::env::home_dir());
    (!is_off).then(|| in_home.map_or(text.into(), |(rest, home)| home.join(rest)))
}

struct Reader<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Reader<'_> {
    fn read<T>(
        &self,
        suffix: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let name = format!("SHMEM_OPS_{suffix}");
        let text = self.0(&name).filter(|text| !text.trim().is_empty());
        let invalid = |text| format!("{name} is {text:?}, but must be {expected}");
        text.map(|text| parse(text.trim()).ok_or_else(|| invalid(text))).transpose()
    }
}
