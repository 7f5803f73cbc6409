//! Results' shapes, in terms of the arguments' sizes.
//!
//! A real call works them out on numbers, and a compiler on symbols. The compiler asks before the
//! arguments are checked, so nothing here fails.

use smallvec::SmallVec;

use super::arguments::Arguments;
use crate::tensor::{DType, Dims};

/// The length of one dimension of a result.
#[derive(Clone, Copy, Debug)]
pub enum Extent {
    /// That of a tensor's dimension.
    Same(&'static str, usize),
    /// That, times the number of ranks.
    Gathered(&'static str, usize),
    /// That, over the number of ranks.
    Scattered(&'static str, usize),
    /// The sum of a list.
    Sum(&'static str),
    /// None at all.
    Zero,
}

/// The shape of a result.
#[derive(Clone, Debug)]
pub struct Shape(pub SmallVec<[Extent; 3]>);

/// The shape and type of each tensor that an operator returns.
pub type Results = SmallVec<[(Shape, DType); 2]>;

impl Shape {
    /// That of the argument called `name`.
    pub(crate) fn of(arguments: &Arguments, name: &'static str) -> Self {
        Self((0..arguments.tensor(name).shape.len()).map(|dim| Extent::Same(name, dim)).collect())
    }

    /// The same with the last dimension of `other` in place of its own.
    pub(crate) fn times(mut self, other: &Self) -> Self {
        self.0.pop();
        self.0.extend(other.0.last().copied());
        self
    }

    /// The same with every rank's `dim` joined. A negative one counts from the end.
    pub(crate) fn gathered(self, dim: i64) -> Self {
        self.scaled(dim, Extent::Gathered)
    }

    /// One rank's share of it along `dim`.
    pub(crate) fn scattered(self, dim: i64) -> Self {
        self.scaled(dim, Extent::Scattered)
    }

    /// Itself if the caller wants the result, and otherwise `[0]`.
    pub(crate) fn if_wanted(self, is_wanted: bool) -> Self {
        if is_wanted { self } else { Self(SmallVec::from_slice(&[Extent::Zero])) }
    }

    /// The lengths in a valid call.
    pub(crate) fn evaluate(&self, arguments: &Arguments, ranks: usize) -> Dims {
        let len = |name, dim: usize| arguments.tensor(name).shape[dim];
        let evaluate = |extent: &Extent| match *extent {
            Extent::Same(name, dim) => len(name, dim),
            Extent::Gathered(name, dim) => len(name, dim).saturating_mul(ranks),
            Extent::Scattered(name, dim) => len(name, dim) / ranks,
            Extent::Sum(name) => arguments.ints(name).iter().sum::<i64>() as usize,
            Extent::Zero => 0,
        };
        self.0.iter().map(evaluate).collect()
    }

    fn scaled(mut self, dim: i64, scale: fn(&'static str, usize) -> Extent) -> Self {
        let index = if dim < 0 { dim + self.0.len() as i64 } else { dim };
        if let Some(extent) = self.0.get_mut(index as usize)
            && let Extent::Same(name, dim) = *extent
        {
            *extent = scale(name, dim);
        }
        self
    }
}
