//! UCX logs every fault that we recover from, and on standard output. So while a thread works for
//! us, its messages are kept back, and the first error joins the next failure that we report.
//! Other users of UCX in the process keep their log.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use super::sys::{self, Functions};

thread_local! {
    static CAPTURES: Cell<u32> = const { Cell::new(0) };
    static FIRST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// A `va_list` is passed as one pointer on x86-64 and on AArch64.
type Arguments = *mut c_void;

unsafe extern "C" {
    fn vsnprintf(text: *mut c_char, size: usize, format: *const c_char, _: Arguments) -> c_int;
}

/// Keeps this thread's messages back for as long as it lives.
pub struct Capture(());

impl Capture {
    pub fn start() -> Self {
        CAPTURES.set(CAPTURES.get() + 1);
        Self(())
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        CAPTURES.set(CAPTURES.get() - 1);
        take_error();
    }
}

pub fn install(ucx: &Functions) {
    if std::env::var_os("UCX_LOG_LEVEL").is_none() {
        // SAFETY: the handler has UCX's signature, but for the `va_list`, and is never unloaded.
        unsafe {
            let handler = std::mem::transmute::<*const (), sys::ucs_log_func_t>(handle as _);
            ucx.ucs_log_push_handler(handler);
        }
    }
}

pub fn take_error() -> Option<String> {
    FIRST_ERROR.take()
}

unsafe extern "C" fn handle(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: sys::ucs_log_level_t,
    _component: *const c_void,
    format: *const c_char,
    arguments: Arguments,
) -> sys::ucs_log_func_rc_t {
    if CAPTURES.get() == 0 || level == sys::UCS_LOG_LEVEL_FATAL {
        return sys::UCS_LOG_FUNC_RC_CONTINUE;
    }
    if level == sys::UCS_LOG_LEVEL_ERROR {
        let mut text = [0; 512];
        // SAFETY: the arguments go with the format, and the text ends within its buffer.
        let text = unsafe {
            vsnprintf(text.as_mut_ptr(), text.len(), format, arguments);
            CStr::from_ptr(text.as_ptr()).to_string_lossy()
        };
        FIRST_ERROR.with_borrow_mut(|first| _ = first.get_or_insert_with(|| text.trim().into()));
    }
    sys::UCS_LOG_FUNC_RC_STOP
}
