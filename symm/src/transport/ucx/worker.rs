//! A UCX worker, which receives active messages and drives its endpoints.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;

use super::endpoint::{Closing, Endpoint};
use super::{Context, Result, check, sys, ucx};

/// The one kind of active message.
pub const MESSAGE_ID: u32 = 0;

/// How often UCX may find work in a row before the caller gets its turn.
const PROGRESS_ROUNDS: usize = 16;

/// Takes a message's header and payload.
pub type Handler<'a> = dyn FnMut(&[u8], &[u8]) + 'a;

pub struct Worker {
    _context: Rc<Context>,
    pub(super) handle: sys::ucp_worker_h,
    fd: libc::c_int,
    pub address: Vec<u8>,
    /// Points to a [`Delivery`] during [`Self::progress`].
    delivery: Cell<*mut c_void>,
    pub(super) closing: RefCell<Vec<Closing>>,
    endpoints_made: Cell<u64>,
    is_armed: Cell<bool>,
}

struct Delivery<'a, 'b> {
    handler: &'a mut Handler<'b>,
    /// It must not unwind through UCX.
    panic: Option<Box<dyn Any + Send>>,
}

impl Worker {
    pub fn new(context: &Rc<Context>) -> Result<Rc<Self>> {
        let (params, mut handle) = (sys::ucp_worker_params_t::default(), null_mut());
        // SAFETY: the context is live, and the mask is empty.
        check(unsafe { ucx().ucp_worker_create(context.handle, &params, &mut handle) })?;
        let mut worker = Self {
            _context: Rc::clone(context),
            handle,
            fd: -1,
            address: Vec::new(),
            delivery: Cell::new(null_mut()),
            closing: RefCell::default(),
            endpoints_made: Cell::new(0),
            is_armed: Cell::new(false),
        };
        let (mut address, mut len_bytes) = (null_mut(), 0);
        // SAFETY: the worker is live. We copy the address that it gives, then return it.
        unsafe {
            check(ucx().ucp_worker_get_efd(handle, &mut worker.fd))?;
            check(ucx().ucp_worker_get_address(handle, &mut address, &mut len_bytes))?;
            worker.address = std::slice::from_raw_parts(address.cast(), len_bytes).to_vec();
            ucx().ucp_worker_release_address(handle, address);
        }
        let worker = Rc::new(worker);
        let fields = sys::UCP_AM_HANDLER_PARAM_FIELD_ID
            | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
            | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG;
        let params = sys::ucp_am_handler_param_t {
            field_mask: fields.into(),
            id: MESSAGE_ID,
            cb: Some(deliver),
            arg: worker.delivery.as_ptr().cast(),
            ..Default::default()
        };
        // SAFETY: the mask names what is set, and the argument lives as long as the worker.
        check(unsafe { ucx().ucp_worker_set_am_recv_handler(handle, &params) }).map(|()| worker)
    }

    /// Starts to connect to the worker of the same team that has this `address`.
    pub fn connect(self: &Rc<Self>, address: &[u8], may_queue: bool) -> Result<Endpoint> {
        self.endpoints_made.set(self.endpoints_made.get() + 1);
        self.disarm();
        Endpoint::new(self, address, may_queue)
    }

    pub fn endpoints_made(&self) -> u64 {
        self.endpoints_made.get()
    }

    /// Sends and receives what it can without waiting, unless it is armed.
    pub fn progress(&self, handler: &mut Handler<'_>) {
        if self.is_armed() {
            return;
        }
        let mut delivery = Delivery { handler, panic: None };
        self.delivery.set((&raw mut delivery).cast());
        // SAFETY: the worker is live, and so is the delivery for as long as it can be called.
        let is_idle =
            (0..PROGRESS_ROUNDS).any(|_| unsafe { ucx().ucp_worker_progress(self.handle) } == 0);
        self.delivery.set(null_mut());
        if let Some(panic) = delivery.panic {
            resume_unwind(panic);
        }
        self.closing.borrow_mut().retain(|closing| !closing.is_over());
        // SAFETY: the worker is live.
        self.is_armed.set(is_idle && unsafe { ucx().ucp_worker_arm(self.handle) } == sys::UCS_OK);
    }

    /// Whether there is nothing to do until [`Self::fd`] is readable. Then call [`Self::disarm`].
    pub fn is_armed(&self) -> bool {
        self.is_armed.get()
    }

    pub fn disarm(&self) {
        self.is_armed.set(false);
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the worker is.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Lets the endpoints finish closing.
        self.progress(&mut |_, _| ());
        self.closing.get_mut().iter_mut().for_each(Closing::abandon);
        // SAFETY: the worker is live, and what its requests point to is freed only after this.
        unsafe { ucx().ucp_worker_destroy(self.handle) };
    }
}

unsafe extern "C" fn deliver(
    delivery: *mut c_void,
    header: *const c_void,
    header_bytes: usize,
    payload: *mut c_void,
    payload_bytes: usize,
    about: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: the first is the worker's `delivery`. Unless the message only announces its payload,
    // which ours never do, UCX lends us the header and the payload until we return.
    unsafe {
        let is_eager = (*about).recv_attr & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) == 0;
        let bytes = |start: *const c_void, len_bytes| {
            let start = NonNull::new(start.cast::<u8>().cast_mut());
            start.map_or(&[][..], |start| std::slice::from_raw_parts(start.as_ptr(), len_bytes))
        };
        if let Some(Delivery { handler, panic }) = (*delivery.cast::<*mut Delivery>()).as_mut()
            && is_eager
        {
            let handle = || handler(bytes(header, header_bytes), bytes(payload, payload_bytes));
            *panic = panic.take().or_else(|| catch_unwind(AssertUnwindSafe(handle)).err());
        }
    }
    sys::UCS_OK
}
