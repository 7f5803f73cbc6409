//! Carries a signal handler's exception, such as Ctrl-C's, from a wait back to the caller.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use pyo3::prelude::*;
use rustix::{process, thread};

thread_local! {
    static CAUGHT: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs Python's signal handlers, and says whether one raised.
pub fn poll() -> bool {
    // Only the main thread runs handlers, so no other need wait for the interpreter.
    is_main_thread()
        && Python::try_attach(|py| py.check_signals().map_err(keep).is_err()).unwrap_or(false)
}

/// Has the current call raise `error` instead of its own.
pub fn keep(error: PyErr) {
    CAUGHT.set(Some(error));
}

/// Fails with the exception that ended the current call, if one did.
pub fn take() -> PyResult<()> {
    CAUGHT.take().map_or(Ok(()), Err)
}

/// Has the interpreter raise that exception as soon as it runs again, as it does Ctrl-C's after any
/// of torch's operators. The dispatcher itself would turn it into a `RuntimeError`.
///
/// Says whether that comes before anything can use the operator's results.
pub fn raise_on_return() -> bool {
    extern "C" fn raise(error: *mut c_void) -> c_int {
        // SAFETY: it is the box made below, and a pending call runs once.
        let error = unsafe { Box::from_raw(error.cast::<PyErr>()) };
        Python::attach(|py| error.restore(py));
        -1
    }
    let Some(error) = CAUGHT.take().filter(|_| is_main_thread()) else { return false };
    let is_direct = Python::attach(|py| {
        py.import("shmem_ops._torch_compat")?.call_method0("is_in_operator_call")?.is_truthy()
    });
    // SAFETY: it may be called without the interpreter, and `raise` takes over the box.
    let failed =
        unsafe { pyo3::ffi::Py_AddPendingCall(Some(raise), Box::into_raw(Box::new(error)).cast()) };
    failed == 0 && is_direct.unwrap_or(false)
}

/// Holds a daemon thread whose call ends during the interpreter's shutdown. Python would end it by
/// unwinding through torch, which aborts the process.
pub fn stay_if_exiting() {
    // SAFETY: it may be called at any time, without the interpreter.
    while unsafe { pyo3::ffi::Py_IsInitialized() } == 0 && !is_main_thread() {
        std::thread::park();
    }
}

fn is_main_thread() -> bool {
    thread::gettid() == process::getpid()
}
