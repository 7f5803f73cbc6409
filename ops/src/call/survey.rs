//! A small exchange before a call is checked, for an operator whose sizes depend on other ranks' data.

use super::arguments::{Arguments, Value};
use super::operator::Operator;
use crate::tensor::Tensor;

/// What ranks tell each other first.
#[derive(Clone, Copy)]
pub(crate) struct Survey {
    /// The tensor of integers that the sizes depend on.
    pub tensor: &'static str,
    /// Whether this call needs it.
    pub is_due: fn(&Arguments) -> bool,
    /// A rank's sizes, given that tensor's values and the number of ranks, which alone decides how
    /// many there are. The arguments may be wrong: the check that follows will say so.
    pub sizes: fn(&Arguments, &[i64], usize) -> Vec<i64>,
}

impl Survey {
    /// The argument that holds all ranks' sizes, in rank order.
    pub const ANSWERS: &str = "survey";
}

impl Operator {
    /// The tensor that must be read on the host for [`Self::survey`], if the call needs one.
    pub fn surveyed<'a>(&self, arguments: &'a Arguments) -> Option<(&'static str, &'a Tensor)> {
        let survey = self.survey.filter(|survey| (survey.is_due)(arguments))?;
        Some((survey.tensor, arguments.optional_tensor(survey.tensor)?))
    }

    /// Adds all ranks' sizes to the arguments. `gather` is a call with the given fingerprint, which
    /// joins every rank's bytes.
    pub fn survey(
        &self,
        arguments: &mut Arguments,
        values: &[i64],
        ranks: usize,
        gather: impl FnOnce(&str, &[u8]) -> shmem_symm::Result<Vec<u8>>,
    ) -> shmem_symm::Result<()> {
        let sizes = (self.survey.expect("the operator has one").sizes)(arguments, values, ranks);
        let mine: Vec<_> = sizes.into_iter().flat_map(i64::to_le_bytes).collect();
        let all = gather(&format!("{}(max_tokens=0)", self.name), &mine)?;
        let all = all.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect();
        arguments.0.push((Survey::ANSWERS, Value::Ints(all)));
        Ok(())
    }
}
