//! The process group's store, asked through a thread of its own.
//!
//! A request to a store whose host is stopped, or dead but for a forked child that holds its
//! sockets, blocks and ignores signals. The caller must still be able to leave.

use std::cell::OnceCell;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use shmem_symm::{Error, Result, Store};

/// How often a caller whose request is unanswered asks whether to go on waiting.
const WATCH_EVERY: Duration = Duration::from_millis(250);

type StoreRequest = Box<dyn FnOnce(&Bound<'_, PyAny>) + Send>;

/// A `shmem_ops._runtime.store.GroupStore`.
pub struct PythonStore<'a> {
    jobs: Sender<StoreRequest>,
    worker: JoinHandle<()>,
    /// Is given the time that a request has taken, and ends the wait by failing.
    watch: &'a dyn Fn(Duration) -> Result<()>,
    /// Why the caller left the worker with a request, if it did.
    abandoned: OnceCell<Error>,
}

impl<'a> PythonStore<'a> {
    pub fn open(store: Py<PyAny>, watch: &'a dyn Fn(Duration) -> Result<()>) -> Result<Self> {
        let (jobs, inbox) = mpsc::channel::<StoreRequest>();
        let serve = move || {
            for job in inbox {
                Python::try_attach(|py| job(store.bind(py)));
            }
        };
        let worker = std::thread::Builder::new().name("shmem-ops-store".into()).spawn(serve);
        let worker =
            worker.map_err(|error| Error::Local(format!("cannot start a thread: {error}")))?;
        Ok(Self { jobs, worker, watch, abandoned: OnceCell::new() })
    }

    /// Fails only if it is interrupted: the store's host may be gone, and with it any need to tidy.
    pub fn close(self) -> Result<()> {
        let was_abandoned = self.abandoned.get().is_some();
        let closed = self.ask(|store| store.call_method0("close").map(drop));
        drop(self.jobs);
        if self.abandoned.get().is_none() {
            let _ = self.worker.join();
        }
        if closed == Err(Error::Interrupted) && !was_abandoned { closed } else { Ok(()) }
    }

    fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T> + Send + 'static,
    ) -> Result<T> {
        let (start, (reply, mut answer)) = (Instant::now(), mpsc::channel());
        let job = move |store: &Bound<'_, PyAny>| {
            let failure = |error: PyErr| Error::Store(error.value(store.py()).to_string());
            let _ = reply.send(request(store).map_err(failure));
        };
        if let Some(error) = self.abandoned.get() {
            return Err(error.clone());
        }
        // If the worker is gone, so is `reply`.
        let _ = self.jobs.send(Box::new(job));
        loop {
            // The worker needs the interpreter, which a caller from C++ may be holding.
            let answer = &mut answer;
            match Python::attach(|py| py.detach(move || answer.recv_timeout(WATCH_EVERY))) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::Store("the interpreter is shutting down".into()));
                }
                Err(RecvTimeoutError::Timeout) => (self.watch)(start.elapsed())
                    .map_err(|error| self.abandoned.get_or_init(|| error).clone())?,
            }
        }
    }
}

impl Store for PythonStore<'_> {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let entry = (key.to_owned(), value.to_owned());
        self.ask(|store| store.call_method1("set", entry).map(drop))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let key = key.to_owned();
        self.ask(|store| store.call_method1("get", (key,))?.extract())
    }
}
