//! Carries a signal handler's exception, such as Ctrl-C's, from a wait back to the caller.

use std::cell::Cell;

use pyo3::prelude::*;
use rustix::{process, thread};

thread_local! {
    static CAUGHT: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// The exception that ended a call, if one did.
pub struct Interruption(pub Option<PyErr>);

impl Interruption {
    pub fn happened(&self) -> bool {
        self.0.is_some()
    }

    /// Makes it Python's current exception.
    pub fn restore(&self) {
        Python::attach(|py| self.0.iter().for_each(|error| error.clone_ref(py).restore(py)));
    }
}

/// Runs Python's signal handlers, and says whether one raised.
pub fn poll() -> bool {
    // Only the main thread runs handlers, so no other need wait for the interpreter.
    thread::gettid() == process::getpid()
        && Python::try_attach(|py| py.check_signals().map_err(keep).is_err()).unwrap_or(false)
}

/// Holds a daemon thread whose call ends during the interpreter's shutdown. Python would end it by
/// unwinding through torch, which aborts the process.
pub fn stay_if_exiting() {
    // SAFETY: it may be called at any time, without the interpreter.
    while unsafe { pyo3::ffi::Py_IsInitialized() } == 0 && thread::gettid() != process::getpid() {
        std::thread::park();
    }
}

/// Has the current call raise `error` instead of its own.
pub fn keep(error: PyErr) {
    CAUGHT.set(Some(error));
}

pub fn take_interruption() -> Box<Interruption> {
    Box::new(Interruption(CAUGHT.take()))
}
