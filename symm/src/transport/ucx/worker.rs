//! A UCX worker, with its connections and the operations that are under way on them.
//!
//! Dropping a worker is the one way to be sure, on any transport, that nothing more will arrive
//! through it or be read for it.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;

use super::{Context, RemoteKey, Result, check, sys, ucx};
use crate::transport::sockets;

/// The most of a message that is kept.
const MESSAGE_BYTES: usize = 1 << 20;

pub struct Worker {
    _context: Rc<Context>,
    handle: sys::ucp_worker_h,
    fd: libc::c_int,
    pub address: Vec<u8>,
    endpoints: Vec<sys::ucp_ep_h>,
    flights: HashMap<Request, Pending>,
    last_flight: u64,
    /// The latest error on any endpoint, which UCX's callback writes.
    fault: Box<Cell<sys::ucs_status_t>>,
    /// Whether there is nothing to do until `fd` is readable.
    is_armed: bool,
}

/// One of a worker's connections.
#[derive(Clone, Copy)]
pub struct Endpoint(usize);

/// Some operations that complete together.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Request(u64);

/// What UCX needs until a flight is over.
#[derive(Default)]
struct Pending {
    pending: Vec<*mut c_void>,
    key: Option<sys::ucp_rkey_h>,
    message: Vec<u8>,
}

impl Worker {
    pub fn new(context: &Rc<Context>) -> Result<Self> {
        sockets::check_for_a_port()?;
        let (params, mut handle) = (sys::ucp_worker_params_t::default(), null_mut());
        // SAFETY: the context is live, and the mask is empty.
        check(unsafe { ucx().ucp_worker_create(context.0, &params, &mut handle) })?;
        let mut worker = Self {
            _context: Rc::clone(context),
            handle,
            fd: -1,
            address: Vec::new(),
            endpoints: Vec::new(),
            flights: HashMap::new(),
            last_flight: 0,
            fault: Box::new(Cell::new(sys::UCS_OK)),
            is_armed: false,
        };
        let (mut address, mut len_bytes) = (null_mut(), 0);
        // SAFETY: the worker is live. We copy the address that it gives, then return it.
        unsafe {
            check(ucx().ucp_worker_get_efd(handle, &mut worker.fd))?;
            check(ucx().ucp_worker_get_address(handle, &mut address, &mut len_bytes))?;
            worker.address = std::slice::from_raw_parts(address.cast(), len_bytes).to_vec();
            ucx().ucp_worker_release_address(handle, address);
        }
        Ok(worker)
    }

    /// Starts to connect to the worker of the same team that has this `address`.
    pub fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        unsafe extern "C" fn note(fault: *mut c_void, _: sys::ucp_ep_h, status: sys::ucs_status_t) {
            // SAFETY: it is the worker's `fault`, which outlives its endpoints.
            unsafe { &*fault.cast::<Cell<sys::ucs_status_t>>() }.set(status);
        }
        let fields = sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let params = sys::ucp_ep_params_t {
            field_mask: fields.into(),
            address: address.as_ptr().cast(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t { cb: Some(note), arg: self.fault.as_ptr().cast() },
            ..Default::default()
        };
        let mut endpoint = null_mut();
        // SAFETY: the mask names what is set, and the address is one that UCX packed.
        check(unsafe { ucx().ucp_ep_create(self.handle, &params, &mut endpoint) })?;
        self.endpoints.push(endpoint);
        self.is_armed = false;
        Ok(Endpoint(self.endpoints.len() - 1))
    }

    /// The rate that the devices claim, in bytes a second.
    pub fn rate(&self, endpoint: Endpoint) -> Result<f64> {
        let params = sys::ucp_ep_evaluate_perf_param_t {
            field_mask: sys::UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE.into(),
            message_size: 1 << 30,
        };
        let field_mask = sys::UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME.into();
        let mut answer = sys::ucp_ep_evaluate_perf_attr_t { field_mask, estimated_time: 0.0 };
        // SAFETY: the endpoint is live, and the masks name what is set and wanted.
        check(unsafe {
            ucx().ucp_ep_evaluate_perf(self.endpoints[endpoint.0], &params, &mut answer)
        })?;
        Ok(params.message_size as f64 / answer.estimated_time)
    }

    /// Starts to move equal runs of `local`, one for each of `offsets_bytes` in the peer's memory.
    ///
    /// # Safety
    /// `local` must stay valid until the flight has landed or the worker is dropped. For a get,
    /// nothing else may touch it until then.
    pub unsafe fn transfer(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        offsets_bytes: &[usize],
        local: *mut [u8],
        is_get: bool,
    ) -> Result<Request> {
        let (ep, params) = (self.endpoints[endpoint.0], sys::ucp_request_param_t::default());
        let run_bytes = local.len() / offsets_bytes.len().max(1);
        let ((flight, requests), mut rkey) = (self.start()?, null_mut());
        // SAFETY: the endpoint is live, and the key is one that UCX packed.
        check(unsafe { ucx().ucp_ep_rkey_unpack(ep, key.packed.as_ptr().cast(), &mut rkey) })?;
        requests.key = Some(rkey);
        for (index, &offset_bytes) in offsets_bytes.iter().enumerate() {
            let here = local.cast::<u8>().wrapping_add(index * run_bytes).cast();
            let there = key.locate(offset_bytes, run_bytes);
            // SAFETY: the run is within `local` and the peer's memory, and the caller vouches.
            requests.add(unsafe {
                match is_get {
                    true => ucx().ucp_get_nbx(ep, here, run_bytes, there, rkey, &params),
                    false => ucx().ucp_put_nbx(ep, here, run_bytes, there, rkey, &params),
                }
            })?;
        }
        // A put's own request only says that its source is free. This says that it has arrived.
        // SAFETY: the endpoint is live.
        requests.add(unsafe { ucx().ucp_ep_flush_nbx(ep, &params) }).map(|()| flight)
    }

    /// Starts to send a short message.
    pub fn post(&mut self, endpoint: Endpoint, message: Vec<u8>) -> Result<Request> {
        let (ep, params) = (self.endpoints[endpoint.0], sys::ucp_request_param_t::default());
        let (flight, requests) = self.start()?;
        requests.message = message;
        let (data, len_bytes) = (requests.message.as_ptr().cast(), requests.message.len());
        // SAFETY: the endpoint is live, and the message lives as long as the flight.
        let sent = unsafe { ucx().ucp_tag_send_nbx(ep, data, len_bytes, 0, &params) };
        requests.add(sent).map(|()| flight)
    }

    /// The messages that have come whole, to a worker that does nothing else.
    pub fn take_messages(&mut self) -> Vec<Vec<u8>> {
        let (mut about, params) = (sys::ucp_tag_recv_info_t::default(), Default::default());
        let handle = self.handle;
        // SAFETY: the worker is live.
        let probe = |about: &mut _| unsafe { ucx().ucp_tag_probe_nb(handle, 0, 0, 1, about) };
        while let Some(message) = NonNull::new(probe(&mut about))
            && let Ok((_, requests)) = self.start()
        {
            requests.message = vec![0; about.length.min(MESSAGE_BYTES)];
            let (data, len_bytes) = (requests.message.as_mut_ptr().cast(), requests.message.len());
            // SAFETY: the message is ours to receive, and the buffer lives as long as the flight.
            let _ = requests.add(unsafe {
                ucx().ucp_tag_msg_recv_nbx(handle, data, len_bytes, message.as_ptr(), &params)
            });
        }
        // Its reader finds out if one is damaged.
        let over = self.flights.extract_if(|_, requests| requests.are_done() != Ok(false));
        over.map(|(_, mut requests)| std::mem::take(&mut requests.message)).collect()
    }

    /// Whether all of `flight` is done. If so, it is forgotten.
    pub fn has_landed(&mut self, flight: Request) -> Result<bool> {
        let landed = self.flights.get_mut(&flight).expect("it is under way").are_done()?;
        self.check()?;
        Ok(landed && self.flights.remove(&flight).is_some())
    }

    /// Fails if any connection has.
    pub fn check(&self) -> Result<()> {
        check(self.fault.get())
    }

    /// Sends and receives what it can without waiting.
    pub fn progress(&mut self) {
        // SAFETY: the worker is live.
        unsafe {
            if !self.is_armed && ucx().ucp_worker_progress(self.handle) == 0 {
                self.is_armed = ucx().ucp_worker_arm(self.handle) == sys::UCS_OK;
            }
        }
    }

    /// Becomes readable when there is work. Then call [`Self::wake`].
    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the worker is.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    pub fn wake(&mut self) {
        self.is_armed = false;
    }

    pub fn is_idle(&self) -> bool {
        self.is_armed
    }

    fn start(&mut self) -> Result<(Request, &mut Pending)> {
        self.check()?;
        (self.last_flight, self.is_armed) = (self.last_flight + 1, false);
        let flight = Request(self.last_flight);
        Ok((flight, self.flights.entry(flight).or_default()))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let force = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        let mut closing = Pending::default();
        for ep in self.endpoints.drain(..) {
            // SAFETY: the endpoint is live, and is not used again.
            let _ = closing.add(unsafe { ucx().ucp_ep_close_nbx(ep, &force) });
        }
        // With any progress now, UCX 1.22 might resume a flush on an endpoint that it has freed.
        drop(closing);
        self.flights.clear();
        // SAFETY: the worker is live, and makes no more progress on what the flights held.
        unsafe { ucx().ucp_worker_destroy(self.handle) };
    }
}

impl Pending {
    /// Takes what an operation returns: null if it is done, a small negative status, or a request.
    fn add(&mut self, outcome: *mut c_void) -> Result<()> {
        if (sys::UCS_ERR_LAST.into()..=0).contains(&(outcome as isize)) {
            return check(outcome as isize as sys::ucs_status_t);
        }
        self.pending.push(outcome);
        Ok(())
    }

    fn are_done(&mut self) -> Result<bool> {
        while let Some(&request) = self.pending.last() {
            match status(request) {
                sys::UCS_INPROGRESS => return Ok(false),
                status => check(status)?,
            }
            self.pending.pop();
            // SAFETY: we no longer have the request.
            unsafe { ucx().ucp_request_free(request) };
        }
        Ok(true)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        // SAFETY: each is given back once, while its worker lives, and when UCX will not use it.
        unsafe {
            self.pending.iter().for_each(|&request| ucx().ucp_request_free(request));
            self.key.into_iter().for_each(|rkey| ucx().ucp_rkey_destroy(rkey));
        }
    }
}

fn status(request: *mut c_void) -> sys::ucs_status_t {
    // SAFETY: callers pass a request that they have not freed.
    unsafe { ucx().ucp_request_check_status(request) }
}
