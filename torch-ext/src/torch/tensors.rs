//! Translates between torch's tensors and the operators' descriptions of them.

use cxx::UniquePtr;
use rustix::mm::{Advice, madvise};
use shmem_ops::call::{Allocator, Refusal};
use shmem_ops::tensor::{DType, Device, Dims, Tensor};
use smallvec::SmallVec;

use super::ffi::bridge;
use super::temporaries::Temporaries;

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// By `c10::DeviceType`. torch_npu takes the slot for private use.
const DEVICES: [(i32, &str); 6] =
    [(0, "cpu"), (1, "cuda"), (12, "xpu"), (13, "mps"), (14, "meta"), (20, "npu")];

/// The type with this code, which the argument called `name` has.
pub fn dtype(name: &str, code: i32) -> Result<DType, Refusal> {
    DType::ALL.iter().find(|dtype| dtype.code == code).copied().ok_or_else(|| {
        Refusal(format!("{name} has a quantised or bit dtype, but must have a plain numeric one"))
    })
}

/// Describes the argument called `name`, if its elements are all there to be read.
pub fn describe(name: &str, tensor: &bridge::Tensor, is_written: bool) -> Result<Tensor, Refusal> {
    let Some(raw) = bridge::describe(tensor, is_written).ok().filter(|raw| raw.strided) else {
        return Err(Refusal(format!(
            "{name} is sparse, opaque or None, but must be a dense tensor"
        )));
    };
    let kind = DEVICES.iter().find(|entry| entry.0 == raw.device_type);
    let kind = kind.map_or("another device", |entry| entry.1);
    let index = usize::try_from(raw.device_index).ok().filter(|_| kind != Device::CPU.kind);
    let dims = |values: &[i64]| values.iter().map(|&value| value as usize).collect();
    let tensor = Tensor {
        data: raw.address as *mut u8,
        dtype: dtype(name, raw.dtype)?,
        device: Device { kind, index },
        shape: dims(raw.shape),
        strides_elems: dims(raw.strides_elems),
    };
    if kind == "meta" {
        return Err(Refusal(format!("{name} is on device meta, but must be on one that has data")));
    }
    // A sharded parameter, for one, keeps its shape while its storage is freed.
    if tensor.reach_bytes(raw.offset_elems as usize) > raw.storage_bytes as usize {
        return Err(Refusal(format!(
            "{name} is {tensor}, but its storage of {} bytes is too small to hold that",
            raw.storage_bytes
        )));
    }
    // Autograd's lazy zeros have a storage of the right size, at address 0.
    let offset_bytes = raw.offset_elems as usize * tensor.dtype.elem.size_bytes();
    if raw.address == offset_bytes && tensor.reach_bytes(0) > 0 {
        return Err(Refusal(format!("{name} is {tensor}, but has no memory: pass a clone")));
    }
    Ok(tensor)
}

/// A call's results, made on the device of its first argument.
pub struct TorchAllocator<'a> {
    pub neighbour: &'a bridge::Tensor,
    pub tensors: &'a mut SmallVec<[UniquePtr<bridge::Tensor>; 2]>,
    pub temporaries: &'a mut Temporaries,
}

impl Allocator for TorchAllocator<'_> {
    fn allocate(&mut self, shape: &[usize], dtype: DType) -> Result<*mut u8, Refusal> {
        let form = Tensor::meta(dtype, shape);
        let signed = |dims: &Dims| dims.iter().map(|&n| n as i64).collect::<SmallVec<[_; 5]>>();
        let tensor = bridge::empty(
            &signed(&form.shape),
            &signed(&form.strides_elems),
            dtype.code,
            self.neighbour,
        )
        .map_err(|_| Refusal(format!("there is not enough memory for its result, {form}")))?;
        let made = describe("the result", &tensor, true)?;
        if made.device == Device::CPU {
            ask_for_huge_pages(made.data, made.reach_bytes(0));
        }
        self.tensors.push(tensor);
        Ok(made.data)
    }

    fn allocate_on_host(&mut self, shape: &[usize], dtype: DType) -> Result<*mut u8, Refusal> {
        let form = Tensor::meta(dtype, shape);
        let data = self.temporaries.next(form.reach_bytes(0), ask_for_huge_pages);
        data.ok_or_else(|| Refusal(format!("there is not enough memory for a temporary, {form}")))
    }
}

/// A large result is often fresh from the kernel, and small pages would cost a fault each.
fn ask_for_huge_pages(data: *mut u8, len_bytes: usize) {
    let skipped_bytes = data.align_offset(HUGE_PAGE_BYTES);
    let whole_bytes = len_bytes.saturating_sub(skipped_bytes) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    if whole_bytes > 0 {
        // SAFETY: the range is within a tensor of ours, and this advice changes no content.
        let _ =
            unsafe { madvise(data.add(skipped_bytes).cast(), whole_bytes, Advice::LinuxHugepage) };
    }
}
