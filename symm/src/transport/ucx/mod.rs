//! The part of UCX that we use, as types that release what they hold. One thread owns them all.

mod hooks;
mod library;
mod worker;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, missing_docs)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/ucx.rs"));
}

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::OnceLock;

pub use library::version;
use library::{check, ucx};
pub use worker::{Endpoint, Request, Worker};

use super::RemoteKey;
use crate::Process;

/// Errors are UCX's own words.
pub type Result<T> = std::result::Result<T, String>;

/// How we set UCX up, unless the environment has `UCX_<name>`.
const DEFAULTS: &[(&str, &str)] = &[
    // We have shared memory of our own, and it must not bypass what counts as a network.
    ("TLS", "^sm,self"),
    // With these, a short message needs no handshake.
    ("RESOLVE_REMOTE_EP_ID", "off"),
    ("RNDV_THRESH", "inf"),
    // One connection for each endpoint, so that nothing arrives on one that has failed.
    ("MAX_RMA_RAILS", "1"),
    ("MAX_RNDV_RAILS", "1"),
    // Each piece of a put costs a system call and an answer.
    ("TCP_TX_SEG_SIZE", "128k"),
    ("TCP_RX_SEG_SIZE", "128k"),
    ("TCP_CONN_NB", "y"),
    ("TCP_MAX_CONN_RETRIES", "1"),
    // `sockets` knows UCX's sockets by this.
    ("TCP_SYN_CNT", "1"),
    // Its default, which in UCX 1.13 the line above overwrites with 0.
    ("TCP_TX_MAX_BUFS", "-1"),
    // The kernel answers these probes for a stopped process, so only a cut link fails them.
    ("TCP_KEEPIDLE", "1s"),
    ("TCP_KEEPINTVL", "1s"),
    ("TCP_KEEPCNT", "3"),
];

/// UCX, set up for some network devices.
pub struct Context(sys::ucp_context_h);

/// Memory that peers may read and write for as long as this lives.
pub struct Region {
    context: Rc<Context>,
    handle: sys::ucp_mem_h,
    pub key: RemoteKey,
}

impl Context {
    /// `devices` is a list in UCX's syntax, or `None` for all.
    pub fn new(devices: Option<&str>, has_rdma: bool) -> Result<Rc<Self>> {
        static USER: OnceLock<Process> = OnceLock::new();
        version()?;
        hooks::adopt_this_thread();
        if !USER.get_or_init(Process::current).is_current() {
            return Err("UCX was in use in the process that this one was forked from".into());
        }
        let mut config = null_mut();
        // SAFETY: it takes no prefix and no file, and fills in `config`.
        check(unsafe { ucx().ucp_config_read(null(), null(), &mut config) })?;
        // RDMA needs UCX's own probes. Over TCP they would keep the kernel's from ever being sent.
        let probes = ("KEEPALIVE_INTERVAL", if has_rdma { "500ms" } else { "inf" });
        let chosen = devices.map(|list| ("NET_DEVICES", list)).into_iter().chain([probes]);
        for (name, value) in DEFAULTS.iter().copied().chain(chosen) {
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
            features: (sys::UCP_FEATURE_RMA | sys::UCP_FEATURE_TAG | sys::UCP_FEATURE_WAKEUP)
                .into(),
            ..Default::default()
        };
        let mut context = null_mut();
        // SAFETY: the mask names what is set. The context keeps no reference to the configuration.
        let status = unsafe {
            let status = ucx().ucp_init_version(1, 13, &params, config, &mut context);
            ucx().ucp_config_release(config);
            status
        };
        check(status).map_err(|error| format!("UCX finds no network to use ({error})"))?;
        Ok(Rc::new(Self(context)))
    }

    /// # Safety
    /// The range must stay mapped, and be fit for any bytes at any time, until no peer that has
    /// the key will use it, or until every worker is dropped.
    pub unsafe fn expose(self: &Rc<Self>, start: *mut u8, len_bytes: usize) -> Result<Region> {
        let fields = sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH;
        let params = sys::ucp_mem_map_params_t {
            field_mask: fields.into(),
            address: start.cast(),
            length: len_bytes,
            ..Default::default()
        };
        let (mut handle, mut packed, mut packed_bytes) = (null_mut(), null_mut(), 0);
        // SAFETY: the mask names what is set, and the caller vouches for the range.
        check(unsafe { ucx().ucp_mem_map(self.0, &params, &mut handle) })?;
        let key = RemoteKey { address: start as u64, len_bytes, packed: Vec::new() };
        let mut region = Region { context: Rc::clone(self), handle, key };
        // SAFETY: the handle is this context's. We copy the buffer that it gives, then return it.
        unsafe {
            check(ucx().ucp_rkey_pack(self.0, handle, &mut packed, &mut packed_bytes))?;
            region.key.packed = std::slice::from_raw_parts(packed.cast(), packed_bytes).to_vec();
            ucx().ucp_rkey_buffer_release(packed);
        }
        Ok(region)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything that was made from the context held on to it, and so is gone.
        unsafe { ucx().ucp_cleanup(self.0) };
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the handle is this context's, and nothing else has it.
        unsafe { ucx().ucp_mem_unmap(self.context.0, self.handle) };
    }
}
