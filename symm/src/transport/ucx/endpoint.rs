//! A connection to another worker, which sends one active message at a time.
//!
//! The first time that UCX has to queue a message, it asks the receiver to connect back. If that
//! exchange is reset over TCP, UCX 1.13 aborts the process, and later releases can wait for ever.
//! So over TCP we keep a message until UCX takes it at once, and UCX holds no request of ours.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;

use super::worker::{MESSAGE_ID, Worker};
use super::{Result, check, sys, ucx};
use crate::transport::message::{Envelope, Payload};

pub struct Endpoint {
    worker: Rc<Worker>,
    handle: sys::ucp_ep_h,
    /// Its error, which UCX's callback writes.
    fault: Rc<Cell<sys::ucs_status_t>>,
    may_queue: bool,
    /// The latest message, whether UCX has yet to take it, and its request if UCX has queued it.
    message: (Vec<u8>, Payload),
    is_unsent: bool,
    request: Option<Request>,
}

/// What UCX may use of a dropped endpoint until these requests are over.
pub struct Closing {
    requests: Vec<Request>,
    _fault: Rc<Cell<sys::ucs_status_t>>,
    _message: (Vec<u8>, Payload),
}

struct Request(NonNull<c_void>);

impl Endpoint {
    pub(super) fn new(worker: &Rc<Worker>, address: &[u8], may_queue: bool) -> Result<Self> {
        unsafe extern "C" fn note(fault: *mut c_void, _: sys::ucp_ep_h, status: sys::ucs_status_t) {
            // SAFETY: it is the endpoint's `fault`, which lives until that has closed.
            unsafe { fault.cast::<sys::ucs_status_t>().write(status) };
        }
        let fault = Rc::new(Cell::new(sys::UCS_OK));
        let fields = sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let params = sys::ucp_ep_params_t {
            field_mask: fields.into(),
            address: address.as_ptr().cast(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t { cb: Some(note), arg: fault.as_ptr().cast() },
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the mask names what is set, and the address is one that UCX packed.
        check(unsafe { ucx().ucp_ep_create(worker.handle, &params, &mut handle) })?;
        let (worker, message) = (Rc::clone(worker), (Vec::new(), Payload::EMPTY));
        Ok(Self { worker, handle, fault, may_queue, message, is_unsent: false, request: None })
    }

    /// Fails if the connection has.
    pub fn check(&self) -> Result<()> {
        check(self.fault.get())
    }

    /// Goes on with the latest message, and says whether it can take another.
    pub fn is_ready(&mut self) -> Result<bool> {
        if self.is_unsent {
            self.offer()?;
        }
        let status = self.request.as_ref().map_or(sys::UCS_OK, Request::status);
        if self.is_unsent || status == sys::UCS_INPROGRESS {
            return Ok(false);
        }
        (self.request, self.message.1) = (None, Payload::EMPTY);
        check(status).map(|()| true)
    }

    /// # Panics
    /// Unless it [`Self::is_ready`].
    pub fn send(&mut self, envelope: &Envelope, payload: Payload) -> Result<()> {
        assert!(!self.is_unsent && self.request.is_none(), "the last message is still being sent");
        self.message = (postcard::to_allocvec(envelope).expect("it is plain data"), payload);
        self.offer()
    }

    fn offer(&mut self) -> Result<()> {
        let at_once = if self.may_queue { 0 } else { sys::UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL };
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS | at_once,
            flags: sys::UCP_AM_SEND_FLAG_EAGER,
            ..Default::default()
        };
        let (header, payload) = (&self.message.0, self.message.1.bytes());
        // SAFETY: the endpoint is live, and the message is kept until its request is over.
        let outcome = unsafe {
            ucx().ucp_am_send_nbx(
                self.handle,
                MESSAGE_ID,
                header.as_ptr().cast(),
                header.len(),
                payload.cast(),
                payload.len(),
                &params,
            )
        };
        self.is_unsent = outcome as isize == isize::from(sys::UCS_ERR_NO_RESOURCE);
        if outcome.is_null() || self.is_unsent {
            return Ok(());
        }
        self.worker.disarm();
        Request::new(outcome).map(|request| self.request = request)
    }

    /// The rate that the devices claim, in bytes a second.
    pub fn rate(&self) -> Result<f64> {
        let params = sys::ucp_ep_evaluate_perf_param_t {
            field_mask: sys::UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE.into(),
            message_size: 1 << 30,
        };
        let field_mask = sys::UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME.into();
        let mut answer = sys::ucp_ep_evaluate_perf_attr_t { field_mask, estimated_time: 0.0 };
        // SAFETY: the endpoint is live, and the masks name what is set and wanted.
        check(unsafe { ucx().ucp_ep_evaluate_perf(self.handle, &params, &mut answer) })?;
        Ok(params.message_size as f64 / answer.estimated_time)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let force = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint is live, and is not used again.
        let close = Request::new(unsafe { ucx().ucp_ep_close_nbx(self.handle, &force) });
        self.worker.closing.borrow_mut().push(Closing {
            requests: close.ok().flatten().into_iter().chain(self.request.take()).collect(),
            _fault: Rc::clone(&self.fault),
            _message: std::mem::replace(&mut self.message, (Vec::new(), Payload::EMPTY)),
        });
        self.worker.disarm();
    }
}

impl Closing {
    pub fn is_over(&self) -> bool {
        self.requests.iter().all(|request| request.status() != sys::UCS_INPROGRESS)
    }

    /// Gives the requests back, which must happen while their worker lives.
    pub fn abandon(&mut self) {
        self.requests.clear();
    }
}

impl Request {
    /// Takes what an operation returns: null if it is done, a small negative status, or a request.
    fn new(outcome: *mut c_void) -> Result<Option<Self>> {
        match (sys::UCS_ERR_LAST.into()..0).contains(&(outcome as isize)) {
            true => check(outcome as isize as sys::ucs_status_t).map(|()| None),
            false => Ok(NonNull::new(outcome).map(Self)),
        }
    }

    fn status(&self) -> sys::ucs_status_t {
        // SAFETY: the request has not been freed.
        unsafe { ucx().ucp_request_check_status(self.0.as_ptr()) }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: it is given back once, while its worker lives.
        unsafe { ucx().ucp_request_free(self.0.as_ptr()) };
    }
}
