//! The Ascend device library, loaded at run time: either CANN's build of it, or the twin's.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr::{NonNull, null_mut};

/// The C interface, which `include/shmem_ops_ascend.h` documents.
#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

/// An error names the vendor's call that failed, and its status.
pub type Result<T> = std::result::Result<T, String>;

/// A loaded library. It is never unloaded, as the vendor's runtime keeps threads in it.
#[derive(Clone, Copy)]
pub struct Library(&'static sys::Functions);

impl Library {
    /// Loads the library at `path`.
    ///
    /// # Safety
    /// It must have been built from this version's sources.
    pub unsafe fn open(path: &Path) -> Result<Self> {
        // SAFETY: the caller vouches for its initialisers, and that its functions fit the bindings.
        let functions = unsafe { sys::Functions::new(path) };
        let functions =
            functions.map_err(|error| format!("cannot load the device library: {error}"))?;
        Ok(Self(Box::leak(Box::new(functions))))
    }

    /// The name of a device's chip, and the rest of what the library knows of it.
    pub fn describe(self, device: i32) -> Result<(String, sys::AscendDevice)> {
        let mut found = sys::AscendDevice::default();
        // SAFETY: it only fills in the description, whose name it terminates.
        let soc = unsafe {
            check(self.0.shmem_ops_describe(device, &mut found))?;
            CStr::from_ptr(found.soc.as_ptr())
        };
        Ok((soc.to_string_lossy().into(), found))
    }

    /// Asks the runtime to let kernels wait for `wanted_us`, and returns how long they may.
    pub fn allow_waits(self, device: i32, wanted_us: u64) -> Result<u64> {
        let mut allowed_us = 0;
        // SAFETY: it only sets the number.
        unsafe { check(self.0.shmem_ops_allow_waits(device, wanted_us, &mut allowed_us)) }?;
        Ok(allowed_us)
    }

    /// How many of the device's launches have been captured in graphs.
    pub fn captures(self, device: i32) -> Result<u64> {
        let mut count = 0;
        // SAFETY: it only sets the number.
        unsafe { check(self.0.shmem_ops_captures(device, &mut count)) }.map(|()| count)
    }

    /// Gives a graph with such launches, which is about to be replayed, its place in their order.
    ///
    /// # Safety
    /// `stream` must be an `aclrtStream` of the device.
    pub unsafe fn before_replay(self, device: i32, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { check(self.0.shmem_ops_before_replay(device, stream)) }
    }

    /// A new id, for all ranks to connect with.
    pub fn unique_id(self) -> Result<sys::AscendUniqueId> {
        let mut id = sys::AscendUniqueId::default();
        // SAFETY: it only fills in the id.
        unsafe { check(self.0.shmem_ops_unique_id(&mut id)) }.map(|()| id)
    }

    /// Connects to the other ranks, and maps their heaps.
    pub fn connect(self, config: &sys::AscendConfig) -> Result<DeviceContext> {
        let mut handle = null_mut();
        // SAFETY: it only reads the configuration, and sets the pointer.
        unsafe { check(self.0.shmem_ops_connect(config, &mut handle)) }?;
        Ok(DeviceContext {
            library: self,
            handle: NonNull::new(handle).expect("it succeeded"),
            config: *config,
            process_id: std::process::id(),
            is_abandoned: false,
        })
    }
}

/// A plan in the kernel's layout.
#[derive(Default)]
pub struct Image {
    /// Where each lane's steps start, then where the last one's end.
    pub lane_starts: Vec<u32>,
    /// For each rank, the lane that sends it the call header, and owns the RoCE queue pair to it.
    pub owner_lanes: Vec<u32>,
    /// Every lane's steps.
    pub steps: Vec<sys::AscendStep>,
    /// What the steps read and write.
    pub regions: Vec<sys::AscendRegion>,
}

/// A plan in device memory. It lasts until it is discarded, or its context is dropped.
pub struct Program {
    handle: NonNull<sys::AscendProgram>,
    /// How much device memory it takes.
    pub size_bytes: usize,
}

/// A user's symmetric allocation. It lasts until it is freed.
pub struct Segment(sys::AscendAllocation);

impl Segment {
    /// Where it starts for the device, and for the host, or 0 if that cannot reach it.
    pub fn addresses(&self) -> (u64, u64) {
        (self.0.address, self.0.host_address)
    }
}

/// A rank's connection to the others' devices.
pub struct DeviceContext {
    library: Library,
    handle: NonNull<sys::AscendContext>,
    config: sys::AscendConfig,
    process_id: u32,
    /// Whether to leave without waiting for the peers, who may never come.
    pub is_abandoned: bool,
}

// SAFETY: the library selects the device in each call, so any one thread at a time may make them.
unsafe impl Send for DeviceContext {}
// SAFETY: it is only a handle, which only its context uses.
unsafe impl Send for Program {}
// SAFETY: the same.
unsafe impl Send for Segment {}

impl DeviceContext {
    /// The library that made it.
    pub fn library(&self) -> Library {
        self.library
    }

    /// Whether this process is a fork of the one that connected, and so has no device.
    pub fn is_forked(&self) -> bool {
        self.process_id != std::process::id()
    }

    /// Whether a launch returns only once its call has ended, as on the twin with CPU tensors.
    pub fn is_synchronous(&self) -> bool {
        // SAFETY: it takes nothing, and only reads a setting.
        unsafe { self.library.0.shmem_ops_is_synchronous() != 0 }
    }

    /// Copies a plan to the device.
    pub fn upload(&mut self, image: &Image) -> Result<Program> {
        let Image { lane_starts, owner_lanes, steps, regions } = image;
        assert_eq!(owner_lanes.len(), self.config.ranks as usize);
        assert_eq!(
            lane_starts.get(3 * self.config.blocks as usize..),
            Some(&[steps.len() as u32][..])
        );
        let plan = sys::AscendPlan {
            lane_starts: lane_starts.as_ptr(),
            owner_lanes: owner_lanes.as_ptr(),
            steps: steps.as_ptr(),
            regions: regions.as_ptr(),
            region_count: regions.len() as u64,
        };
        let mut handle = null_mut();
        // SAFETY: the context is live, and the arrays are as long as the library takes them to be.
        unsafe {
            check(self.library.0.shmem_ops_upload(self.handle.as_ptr(), &plan, &mut handle))
        }?;
        let size_bytes =
            size_of_val(&**lane_starts) + size_of_val(&**steps) + size_of_val(&**regions);
        Ok(Program { handle: NonNull::new(handle).expect("it succeeded"), size_bytes })
    }

    /// Lets a program's memory be reused, once the calls so far are done.
    ///
    /// # Safety
    /// It must be one of this context's.
    pub unsafe fn discard(&mut self, program: Program) -> Result<()> {
        let (context, program) = (self.handle.as_ptr(), program.handle.as_ptr());
        // SAFETY: both are live, and nothing can use the program again.
        unsafe { check(self.library.0.shmem_ops_discard(context, program)) }
    }

    /// Queues a call on a stream.
    ///
    /// # Safety
    /// The program must be one of this context's, made from a plan that the verifier accepts. The
    /// operands must fit that plan, and stay valid until the stream has run it.
    pub unsafe fn launch(
        &mut self,
        program: &Program,
        call: &sys::AscendCall,
        stream: sys::AscendStream,
    ) -> Result<()> {
        let (context, program) = (self.handle.as_ptr(), program.handle.as_ptr());
        // SAFETY: the context is live, and the caller vouches for the rest.
        unsafe { check(self.library.0.shmem_ops_launch(context, program, call, stream)) }
    }

    /// The latest failures not yet returned, among the finished calls, or with `wait`, among all.
    pub fn status(&mut self, wait: bool) -> Result<sys::AscendStatus> {
        let (context, mut status) = (self.handle.as_ptr(), sys::AscendStatus::default());
        // SAFETY: the context is live.
        unsafe { check(self.library.0.shmem_ops_status(context, wait.into(), &mut status)) }?;
        Ok(status)
    }

    /// Allocates zeroed memory together with the context's other ranks, as a new SHMEM instance.
    pub fn allocate(
        &self,
        id: sys::AscendUniqueId,
        instance: u64,
        len_bytes: u64,
    ) -> Result<Segment> {
        let config =
            sys::AscendConfig { id, instance, bank_bytes: len_bytes, uses_sdma: 0, ..self.config };
        let mut allocation = sys::AscendAllocation::default();
        // SAFETY: it only reads the configuration, and fills in the allocation.
        unsafe { check(self.library.0.shmem_ops_allocate(&config, &mut allocation)) }?;
        Ok(Segment(allocation))
    }

    /// Frees it together with the other ranks.
    ///
    /// # Safety
    /// No rank may use its memory again.
    pub unsafe fn free(&self, segment: Segment) -> Result<()> {
        // SAFETY: the segment is live, and this is its last use.
        unsafe { check(self.library.0.shmem_ops_free(self.config.device, segment.0.segment)) }
    }

    /// Queues a one-sided operation on a stream.
    ///
    /// # Safety
    /// Its rows must be in one of this context's segments, and its local end must stay valid until
    /// the stream has run it.
    pub unsafe fn one_sided(
        &mut self,
        op: &sys::AscendOneSided,
        stream: sys::AscendStream,
    ) -> Result<()> {
        // SAFETY: the context is live, and the caller vouches for the rest.
        unsafe { check(self.library.0.shmem_ops_one_sided(self.handle.as_ptr(), op, stream)) }
    }
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        if self.is_forked() {
            return;
        }
        let (context, abandon) = (self.handle.as_ptr(), self.is_abandoned.into());
        // SAFETY: the context is live, and this is its last use.
        if let Err(error) = unsafe { check(self.library.0.shmem_ops_release(context, abandon)) } {
            eprintln!("shmem-ops: could not release an NPU context: {error}");
        }
    }
}

/// # Safety
/// `error` must be what one of the library's functions has just returned.
unsafe fn check(error: *const c_char) -> Result<()> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: it is a C string that lasts until this thread's next call.
    Err(unsafe { CStr::from_ptr(error) }.to_string_lossy().into())
}
