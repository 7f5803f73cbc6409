//! What an operator has at hand while it checks a call: the group's size, and memory for results.

use super::arguments::Arguments;
use super::checks::{self, Refusal, require};
use super::shapes::{Results, Shape};
use crate::tensor::{DType, Device, Dims, Tensor};

/// Makes a call's results, in the order in which the operator returns them, but for one that the
/// caller gave as `out`. Any more are temporaries, which must live as long as the call.
pub trait Allocator {
    /// The address of a new contiguous tensor on the inputs' device.
    fn allocate(&mut self, shape: &[usize], dtype: DType) -> Result<*mut u8, Refusal>;

    /// The same for a large temporary of a call on CPU tensors. It may be an earlier call's.
    fn allocate_on_host(&mut self, shape: &[usize], dtype: DType) -> Result<*mut u8, Refusal> {
        self.allocate(shape, dtype)
    }
}

/// For calls that are only planned. It keeps a description of each tensor.
#[derive(Default)]
pub struct NoMemory(pub Vec<Tensor>);

impl Allocator for NoMemory {
    fn allocate(&mut self, shape: &[usize], dtype: DType) -> Result<*mut u8, Refusal> {
        self.0.push(Tensor::meta(dtype, shape));
        Ok(std::ptr::null_mut())
    }
}

pub struct Context<'a> {
    pub rank: usize,
    pub ranks: usize,
    pub arguments: &'a Arguments,
    /// Where the first tensor is, and so the results will be.
    pub device: Device,
    pub(super) results: fn(&Arguments) -> Results,
    /// The input that `out` may be.
    pub(super) in_place: Option<&'static str>,
    pub(super) allocator: &'a mut dyn Allocator,
}

impl Context<'_> {
    /// The operator's results, to be called for once the arguments are known to be valid.
    pub fn results<const N: usize>(&mut self) -> Result<[Tensor; N], Refusal> {
        let mut results = (self.results)(self.arguments).into_iter();
        let mut given = self.arguments.optional_tensor("out");
        let mut tensors = [const { None }; N];
        for (tensor, (shape, dtype)) in tensors.iter_mut().zip(&mut results) {
            *tensor = Some(match given.take() {
                Some(out) => self.check_out(out, &self.evaluate(&shape), dtype)?,
                None => self.allocate(self.evaluate(&shape), dtype)?,
            });
        }
        Ok(tensors.map(|tensor| tensor.expect("the operator has that many")))
    }

    /// A tensor that lasts as long as the call.
    pub fn allocate(&mut self, shape: Dims, dtype: DType) -> Result<Tensor, Refusal> {
        checks::addressable(&shape, dtype)?;
        let data = self.allocator.allocate(&shape, dtype)?;
        Ok(Tensor::contiguous(data, dtype, self.device, shape))
    }

    /// The same for a temporary that is worth keeping for the next call.
    pub fn allocate_reused(&mut self, shape: Dims, dtype: DType) -> Result<Tensor, Refusal> {
        if self.device != Device::CPU {
            return self.allocate(shape, dtype);
        }
        checks::addressable(&shape, dtype)?;
        let data = self.allocator.allocate_on_host(&shape, dtype)?;
        Ok(Tensor::contiguous(data, dtype, self.device, shape))
    }

    pub fn evaluate(&self, shape: &Shape) -> Dims {
        shape.evaluate(self.arguments, self.ranks)
    }

    fn check_out(&self, out: &Tensor, shape: &Dims, dtype: DType) -> Result<Tensor, Refusal> {
        require!(
            (out.dtype, &out.shape) == (dtype, shape),
            "out is {out}, but must be {dtype}{shape:?} like the result"
        );
        checks::writable("out", out)?;
        for (name, input) in self.arguments.tensors().filter(|entry| entry.0 != "out") {
            checks::same_device("out", out, name, input)?;
            let is_in_place = self.in_place == Some(name);
            require!(
                !out.may_overlap(input) || is_in_place && out.is_same_view(input),
                "out shares memory with {name}, but must not{}",
                if is_in_place { ", unless it is the very same view" } else { "" }
            );
        }
        Ok(out.clone())
    }
}
