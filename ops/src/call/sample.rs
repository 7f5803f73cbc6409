//! The sizes from which an operator makes up a call, for `explain` and for tests.

use super::checks::{Refusal, require};
use crate::tensor::{DType, Tensor};

/// The flags of `shmem-ops explain` that describe a call. docs/tools.md has their meanings.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the flags are described there")]
pub struct Sample {
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub dtype: DType,
    pub bias: bool,
    pub gather_output: bool,
    pub comm_turn: i64,
    pub experts: usize,
    pub ranks: usize,
}

impl Sample {
    /// A sample with those M, K and N, and no options.
    pub fn new([m, k, n]: [usize; 3], dtype: DType, ranks: usize) -> Self {
        Self { m, k, n, dtype, bias: false, gather_output: false, comm_turn: 0, experts: 1, ranks }
    }

    pub(crate) fn tensor(&self, shape: &[usize]) -> Tensor {
        Tensor::meta(self.dtype, shape)
    }

    /// One rank's share of the size that `flag` gives.
    pub(crate) fn share(&self, flag: &str, size: usize) -> Result<usize, Refusal> {
        let ranks = self.ranks;
        require!(
            size.is_multiple_of(ranks),
            "--{flag} is {size}, but must be divisible by the {ranks} ranks"
        );
        Ok(size / ranks)
    }
}
