//! The declarations that Rust and `csrc/bridge.cpp` share.

/// What each thread of torch's pool runs.
pub struct PoolJob<'a>(pub &'a (dyn Fn(usize) + Sync));

impl PoolJob<'_> {
    fn run(&self, worker: usize) {
        self.0(worker);
    }
}

#[cxx::bridge(namespace = "shmem")]
pub mod bridge {
    /// A tensor's metadata. All but `strided` is zero for other layouts.
    struct Description<'a> {
        strided: bool,
        address: usize,
        dtype: i32,
        device_type: i32,
        device_index: i32,
        storage_bytes: i64,
        offset_elems: i64,
        shape: &'a [i64],
        strides_elems: &'a [i64],
    }

    /// A matrix in host memory, or none if the address is 0.
    #[derive(Default)]
    struct Blob {
        address: usize,
        shape: [i64; 2],
        strides_elems: [i64; 2],
    }

    extern "Rust" {
        type PoolJob<'a>;
        fn run(self: &PoolJob<'_>, worker: usize);
    }

    unsafe extern "C++" {
        include!("shmem-torch/csrc/bridge.h");

        type Tensor;
        type Stack;

        fn take_tensor(self: Pin<&mut Stack>, index: usize) -> Result<UniquePtr<Tensor>>;
        /// Null for `None`.
        fn take_optional_tensor(self: Pin<&mut Stack>, index: usize) -> Result<UniquePtr<Tensor>>;
        fn take_string(self: Pin<&mut Stack>, index: usize) -> Result<String>;
        fn take_int(self: Pin<&mut Stack>, index: usize) -> Result<i64>;
        fn take_ints(self: Pin<&mut Stack>, index: usize) -> Result<Vec<i64>>;
        fn take_float(self: Pin<&mut Stack>, index: usize) -> Result<f64>;
        fn take_bool(self: Pin<&mut Stack>, index: usize) -> Result<bool>;
        /// Negative for `None`.
        fn take_optional_dtype(self: Pin<&mut Stack>, index: usize) -> Result<i32>;
        fn put_result(self: Pin<&mut Stack>, index: usize, tensor: &Tensor) -> Result<()>;

        /// Registers `shmem::<name>`, whose calls reach `handler` with `index`. That returns the text
        /// of an error, or an empty one.
        fn define(
            index: usize,
            name: &str,
            arguments: &str,
            handler: fn(usize, Pin<&mut Stack>) -> String,
        ) -> Result<()>;
        /// The tensor whose `_cdata` that is, for calls that skip the dispatcher.
        ///
        /// # Safety
        /// The tensor must be alive.
        unsafe fn from_implementation(address: usize) -> Result<UniquePtr<Tensor>>;
        fn describe<'a>(tensor: &'a Tensor, is_written: bool) -> Result<Description<'a>>;
        /// A new tensor on `neighbour`'s device.
        fn empty(
            shape: &[i64],
            strides_elems: &[i64],
            dtype: i32,
            neighbour: &Tensor,
        ) -> Result<UniquePtr<Tensor>>;
        /// Passes a tensor to the Python operator `shmem::_lend`.
        fn lend_to_python(tensor: &Tensor) -> Result<()>;
        fn thread_count() -> Result<usize>;
        fn parallel_for(workers: usize, job: &PoolJob<'_>) -> Result<()>;

        /// `c = a @ b + addend` by torch.
        ///
        /// # Safety
        /// The blobs must be readable, and `c` writable and apart from the others.
        unsafe fn matmul(a: &Blob, b: &Blob, addend: &Blob, c: &Blob, dtype: i32) -> Result<()>;
    }
}
