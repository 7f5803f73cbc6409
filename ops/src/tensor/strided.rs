//! A tensor's description: its address, type, device, shape and strides.

use std::fmt;

use smallvec::SmallVec;

use super::dtype::DType;

/// A list with an entry for each dimension.
pub type Dims = SmallVec<[usize; 5]>;

/// Where a tensor's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    /// The kind of device, by its name in torch.
    pub kind: &'static str,
    /// Which one, where there can be several.
    pub index: Option<usize>,
}

impl Device {
    /// The host.
    pub const CPU: Self = Self { kind: "cpu", index: None };
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind)?;
        self.index.map_or(Ok(()), |index| write!(f, ":{index}"))
    }
}

/// A strided tensor that somebody else owns.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The address of its first element.
    pub data: *mut u8,
    /// What it holds.
    pub dtype: DType,
    /// Where it is.
    pub device: Device,
    /// The length of each dimension.
    pub shape: Dims,
    /// The distance between neighbours in each dimension.
    pub strides_elems: Dims,
}

impl Tensor {
    /// A row-major tensor.
    pub fn contiguous(data: *mut u8, dtype: DType, device: Device, shape: Dims) -> Self {
        let mut strides_elems = shape.clone();
        let mut next_elems = 1_usize;
        for (stride_elems, &len) in strides_elems.iter_mut().zip(&shape).rev() {
            *stride_elems = next_elems;
            // Only an empty tensor can overflow here, and its strides are never used.
            next_elems = next_elems.saturating_mul(len.max(1));
        }
        Self { data, dtype, device, shape, strides_elems }
    }

    /// One that has no memory, for calls that are only planned.
    pub fn meta(dtype: DType, shape: &[usize]) -> Self {
        Self::contiguous(std::ptr::null_mut(), dtype, Device::CPU, shape.into())
    }

    /// Whether it is row-major, without gaps.
    pub fn is_contiguous(&self) -> bool {
        let mut levels = self.shape.iter().zip(&self.strides_elems).rev();
        let step = |next_elems: usize, (&len, &stride_elems): (&usize, &usize)| {
            (len == 1 || stride_elems == next_elems).then(|| next_elems.saturating_mul(len))
        };
        levels.try_fold(1, step).is_some()
    }

    /// How much storage it needs, if it starts `offset_elems` into that storage.
    pub fn reach_bytes(&self, offset_elems: usize) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        let spans = self.shape.iter().zip(&self.strides_elems);
        let spans = spans.map(|(len, &stride_elems)| (len - 1).saturating_mul(stride_elems));
        spans
            .fold(offset_elems + 1, usize::saturating_add)
            .saturating_mul(self.dtype.elem.size_bytes())
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
