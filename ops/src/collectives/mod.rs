//! The collectives of `torch.distributed`, on CPUs.
//!
//! They differ from operators in that they take lists of tensors, make no results, and ignore
//! shapes. So each side of a call is one part, or a part for each rank, and a part is a run of
//! elements from each of the call's tensors.

mod chain;
mod exchange;
mod reduce;
mod request;

use std::fmt;

use chain::Chain;
use reduce::Reduce;
pub use request::{Options, Request};
use shmem_symm::Result;
use smallvec::SmallVec;

use crate::builder::{Builder, Check, Route};
use crate::call::plan_size;
use crate::ir::{
    Access, Buffer, Elem, Matrix, Operand, Operands, Plan, Profile, Reduction, Region,
};

/// Who sends what to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "they are torch's")]
pub enum Pattern {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
}

impl Pattern {
    /// Each with its name in `torch.distributed`.
    pub const ALL: [(&str, Self); 8] = [
        ("all_reduce", Self::AllReduce),
        ("reduce", Self::Reduce),
        ("reduce_scatter", Self::ReduceScatter),
        ("broadcast", Self::Broadcast),
        ("all_gather", Self::AllGather),
        ("gather", Self::Gather),
        ("scatter", Self::Scatter),
        ("all_to_all", Self::AllToAll),
    ];

    /// Its name.
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }

    /// How many parts a rank has among its inputs, and among its outputs.
    pub fn parts(self, is_root: bool, ranks: usize) -> [usize; 2] {
        let at_root = |parts| if is_root { parts } else { 0 };
        match self {
            Self::AllReduce => [1, 1],
            Self::Reduce => [1, at_root(1)],
            Self::ReduceScatter => [ranks, 1],
            Self::Broadcast => [at_root(1), 1],
            Self::AllGather => [1, ranks],
            Self::Gather => [1, at_root(ranks)],
            Self::Scatter => [at_root(ranks), 1],
            Self::AllToAll => [ranks, ranks],
        }
    }

    fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }
}

/// All that one rank's plan and fingerprint depend on, besides the profile.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Collective {
    /// Who sends what to whom.
    pub pattern: Pattern,
    /// The tensors' type, by its name in torch.
    pub dtype: &'static str,
    /// What the runs hold.
    pub elem: Elem,
    /// How terms combine, if the pattern reduces.
    pub reduction: Reduction,
    /// The rank that the pattern singles out, if any.
    pub root: usize,
    /// How many runs each part has.
    pub tensors: usize,
    /// The lengths of the inputs' runs, part by part, and then those of the outputs'.
    pub lens_elems: [SmallVec<[usize; 4]>; 2],
    /// Whether the part that this rank sends itself is already where it belongs.
    pub is_in_place: bool,
    /// Whether ranks know only their own pairs' lengths, and so compare them first.
    pub is_uneven: bool,
}

impl Collective {
    /// Refuses one whose plan would take too much time and memory to make.
    pub(crate) fn check_plan_size(&self, profile: &Profile) -> Result<()> {
        let sides = self.lens_elems.iter().map(|lens| lens.iter().map(|&len| len as f64).sum());
        let size_bytes = sides.fold(0.0, f64::max) * self.elem.size_bytes() as f64;
        plan_size::check_transfer(size_bytes, profile)
    }

    /// The plan of `rank`, whose operands are the runs. It may lend those of `least_loan_bytes`.
    /// `check` can end planning that takes long.
    pub fn plan(
        &self,
        profile: &Profile,
        rank: usize,
        least_loan_bytes: usize,
        check: Check,
    ) -> Result<Plan> {
        let Self { pattern, elem, tensors, .. } = *self;
        let first_output = self.lens_elems[0].len();
        let parts = self.lens_elems.each_ref().map(|lens| lens.len() / tensors);
        let own_part = parts.map(|count| rank % count.max(1));
        let entry = |side: usize, (index, &cols): (usize, &usize)| {
            let access = match self.is_in_place && index / tensors == own_part[1] {
                _ if side == 0 => Access::Read,
                true if pattern.reduces() => Access::InPlace,
                true => Access::Read,
                false => Access::Write,
            };
            (Operand::rows(["input", "output"][side], access), Matrix { rows: 1, cols, elem })
        };
        let side =
            |side: usize| self.lens_elems[side].iter().enumerate().map(move |run| entry(side, run));
        let operands = Operands(side(0).chain(side(1)).collect());
        let chain = |first: usize| {
            let run = |index| Region::whole(Buffer::Operand(index), operands.0[index].1);
            Chain::new(1, elem, (first..first + tensors).map(run))
        };
        let mut inputs: Vec<_> = (0..parts[0]).map(|part| chain(part * tensors)).collect();
        let outputs: Vec<_> = (0..parts[1]).map(|at| chain(first_output + at * tensors)).collect();
        if self.is_in_place {
            inputs[own_part[0]] = outputs[own_part[1]].clone();
        }
        Builder::new(&operands, 0, None, profile, rank, check)
            .build(|plan| self.schedule(plan, [&inputs, &outputs], least_loan_bytes))
    }

    fn schedule(
        &self,
        plan: &mut Builder,
        [inputs, outputs]: [&[Chain]; 2],
        least_loan_bytes: usize,
    ) {
        let Self { pattern, elem, reduction, root, tensors, .. } = *self;
        let (ranks, none) = (plan.ranks(), Chain::new(1, elem, []));
        // A side's part for each rank. With `only`, its one part is that rank's alone.
        let by_rank = |parts: &[Chain], only: Option<usize>| -> Vec<Chain> {
            let part =
                |peer| parts.iter().cycle().nth(peer).filter(|_| only.unwrap_or(peer) == peer);
            (0..ranks).map(|peer| part(peer).unwrap_or(&none).clone()).collect()
        };
        let mut exchange = |route, to, from, lends: bool| {
            let least_bytes = if lends && tensors == 1 { least_loan_bytes } else { usize::MAX };
            let (sends, receives) = (by_rank(inputs, to), by_rank(outputs, from));
            exchange::exchange(plan, route, [&sends, &receives], least_bytes);
        };
        // A loan spares the sender a copy, but the reader's is slower. That does not pay where the
        // sender has time to spare, or where one stage serves many readers.
        match pattern {
            Pattern::Broadcast => exchange(Route::Broadcast, None, Some(root), false),
            Pattern::AllGather => exchange(Route::Broadcast, None, None, ranks == 2),
            Pattern::Gather => exchange(Route::Unicast, Some(root), None, false),
            Pattern::Scatter => exchange(Route::Unicast, None, Some(root), true),
            Pattern::AllToAll => exchange(Route::Unicast, None, None, true),
            Pattern::ReduceScatter => {
                exchange::reduce_scatter(plan, inputs, &outputs[0], reduction);
            }
            Pattern::AllReduce | Pattern::Reduce => {
                let (out, root) =
                    (outputs.first().unwrap_or(&none), pattern.has_root().then_some(root));
                Reduce { x: &inputs[0], out, reduction, root }.schedule(plan);
            }
        }
    }
}

/// The fingerprint.
impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pattern, dtype, reduction, root, tensors, .. } = *self;
        let [inputs, outputs] = self.lens_elems.each_ref().map(|lens| &lens[..]);
        // What every rank knows of the lengths.
        let lens = match pattern {
            Pattern::Broadcast | Pattern::Scatter | Pattern::AllGather => outputs,
            _ => inputs,
        };
        write!(f, "{}(", pattern.name())?;
        match lens.chunks(tensors).all(|part| part == &lens[..tensors]) {
            _ if self.is_uneven => write!(f, "{dtype} with a size for each rank")?,
            true => write!(f, "{dtype}{:?}", &lens[..tensors])?,
            false => write!(f, "{dtype}{:?}", lens.chunks(tensors).collect::<Vec<_>>())?,
        }
        if matches!(pattern, Pattern::ReduceScatter | Pattern::AllToAll) && !self.is_uneven {
            write!(f, " for each rank")?;
        }
        if pattern.reduces() {
            write!(f, ", op={}", format!("{reduction:?}").to_lowercase())?;
        }
        if pattern.has_root() {
            write!(f, ", root={root}")?;
        }
        write!(f, ") of torch.distributed")
    }
}
