//! The part of UCX that we use, as types that release what they hold. One thread owns them all.
//!
//! We only send eager active messages, and register no memory. So no peer holds a key to any, and
//! nothing of ours is pinned, cached, or withheld from a forked child.

mod endpoint;
mod library;
mod log;
mod ports;
mod worker;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, missing_docs)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/ucx.rs"));
}

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::OnceLock;

pub use endpoint::Endpoint;
pub use library::version;
use library::{check, ucx};
pub use ports::check_for_a_port;
pub use worker::Worker;

use super::Network;
use crate::Process;

/// Errors are UCX's own words.
pub type Result<T> = std::result::Result<T, String>;

/// The process that has used UCX. Its forks cannot, as they lack UCX's own thread.
pub static FIRST_USER: OnceLock<Process> = OnceLock::new();

/// How we set up our own context, unless the environment has `UCX_<name>`.
const DEFAULTS: &[(&str, &str)] = &[
    // These would register the source.
    ("RNDV_THRESH", "inf"),
    ("ZCOPY_THRESH", "inf"),
    // One connection for each endpoint keeps its messages in order.
    ("MAX_EAGER_RAILS", "1"),
    // The cache would hook the process's `mmap` and `munmap`.
    ("RCACHE_ENABLE", "n"),
    // Otherwise an interface's first message takes a detour through UCX's own thread.
    ("ADAPTIVE_PROGRESS", "n"),
];

const RDMA_DEFAULTS: &[(&str, &str)] = &[("TLS", "ib"), ("KEEPALIVE_INTERVAL", "500ms")];

const TCP_DEFAULTS: &[(&str, &str)] = &[
    ("TLS", "tcp"),
    // With these a fragment is a "short" message, which UCX can send at once and in place.
    ("BCOPY_THRESH", "inf"),
    ("RESOLVE_REMOTE_EP_ID", "off"),
    ("TCP_TX_SEG_SIZE", "132k"),
    ("TCP_RX_SEG_SIZE", "132k"),
    ("TCP_CONN_NB", "y"),
    // We do the retrying, so an attempt on a silent link should fail within seconds.
    ("TCP_MAX_CONN_RETRIES", "1"),
    ("TCP_SYN_CNT", "1"),
    // Its default, which in UCX 1.13 the line above overwrites with 0.
    ("TCP_TX_MAX_BUFS", "-1"),
    // The kernel answers these probes for a stopped process, so only a cut link fails them.
    ("TCP_KEEPIDLE", "1s"),
    ("TCP_KEEPINTVL", "1s"),
    ("TCP_KEEPCNT", "3"),
    // UCX's own probes would keep the kernel's from ever being sent.
    ("KEEPALIVE_INTERVAL", "inf"),
];

/// UCX, set up for one kind of network.
pub struct Context {
    handle: sys::ucp_context_h,
    _log: log::Capture,
}

impl Context {
    pub fn new(network: &Network) -> Result<Rc<Self>> {
        version()?;
        if !FIRST_USER.get_or_init(Process::current).is_current() {
            return Err("UCX was in use in the process that this one was forked from".into());
        }
        let (log, mut config) = (log::Capture::start(), null_mut());
        // SAFETY: it takes no prefix and no file, and fills in `config`.
        check(unsafe { ucx().ucp_config_read(null(), null(), &mut config) })?;
        let (own, devices) = match network {
            Network::Rdma => (RDMA_DEFAULTS, None),
            Network::Tcp(devices) => (TCP_DEFAULTS, devices.as_deref()),
        };
        let devices = devices.map(|list| ("NET_DEVICES", list));
        for (name, value) in DEFAULTS.iter().chain(own).copied().chain(devices) {
            if std::env::var_os(format!("UCX_{name}")).is_some() {
                continue;
            }
            // Older releases take a transport's settings without its prefix.
            for name in [name, name.trim_start_matches("TCP_")] {
                let [name, value] =
                    [name, value].map(|text| CString::new(text).unwrap_or_default());
                // SAFETY: the configuration is live, and the others are C strings.
                unsafe { ucx().ucp_config_modify(config, name.as_ptr(), value.as_ptr()) };
            }
        }
        let params = sys::ucp_params_t {
            field_mask: sys::UCP_PARAM_FIELD_FEATURES.into(),
            features: (sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP).into(),
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the mask names what is set. The context keeps no reference to the configuration.
        let status = unsafe {
            let status = ucx().ucp_init_version(1, 13, &params, config, &mut handle);
            ucx().ucp_config_release(config);
            status
        };
        check(status).map_err(|error| format!("UCX finds no device to use ({error})"))?;
        Ok(Rc::new(Self { handle, _log: log }))
    }

    /// Fails if there are none, as when `UCX_TLS` allows only TCP.
    pub fn rdma_devices(&self) -> Result<Vec<String>> {
        let mut text = vec![0_u8; 64 << 10];
        // SAFETY: the stream writes within the buffer, and is closed before that is read.
        unsafe {
            let stream = libc::fmemopen(text.as_mut_ptr().cast(), text.len() - 1, c"w".as_ptr());
            if !stream.is_null() {
                ucx().ucp_context_print_info(self.handle, stream.cast());
                libc::fclose(stream);
            }
        }
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        Some(rdma_devices_in(&text))
            .filter(|all| !all.is_empty())
            .ok_or("UCX_TLS allows none".into())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything that was made from the context held on to it, and so is gone.
        unsafe { ucx().ucp_cleanup(self.handle) };
    }
}

/// UCX lists a context's resources only as text, each as `transport/device`.
fn rdma_devices_in(info: &str) -> Vec<String> {
    let is_rdma = |transport: &str| ["rc_", "dc_", "ud_"].iter().any(|x| transport.starts_with(x));
    let resources = info.split_whitespace().filter_map(|word| word.split_once('/'));
    let devices =
        resources.filter(|resource| is_rdma(resource.0)).map(|resource| resource.1.into());
    devices.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_devices_with_an_rdma_transport_count() {
        let info = "# resource 0 : flags -- tcp/ib0\n# resource 1 : flags -- rc_mlx5/mlx5_0:1\n\
                    # resource 2 : flags a- ud_verbs/mlx5_0:1\n";
        assert_eq!(rdma_devices_in(info), ["mlx5_0:1"]);
        let loopback = Context::new(&Network::Tcp(Some("lo".into()))).unwrap();
        assert!(loopback.rdma_devices().is_err());
    }

    #[test]
    fn a_failure_quotes_what_ucx_logged() {
        let error = Context::new(&Network::Tcp(Some("no-such-device".into()))).err().unwrap();
        assert!(error.contains("no usable transports/devices"), "{error}");
    }
}
