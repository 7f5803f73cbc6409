//! Checks a collective's tensors, and cuts them into runs.

use smallvec::SmallVec;

use super::{Collective, Pattern};
use crate::call::checks::{self, require};
use crate::call::{PairCount, PairCounts, Refusal};
use crate::ir::{Elem, Reduction};
use crate::tensor::{DType, Tensor};

const SIDES: [&str; 2] = ["input", "output"];

/// A collective's arguments, besides its tensors.
pub struct Options<'a> {
    /// Who sends what to whom.
    pub pattern: Pattern,
    /// The name of a `torch.distributed.ReduceOp`, if the pattern reduces.
    pub reduce_op: &'a str,
    /// The rank that the pattern singles out, if any.
    pub root: i64,
    /// An all-to-all's rows for each rank, of the input and of the output. None mean equal shares.
    pub splits: [&'a [i64]; 2],
}

/// A valid call.
pub struct Request {
    /// What the planner needs to know.
    pub collective: Collective,
    /// Where each of its runs is.
    pub(crate) addresses: [SmallVec<[*mut u8; 4]>; 2],
    /// The inputs and the outputs that a plan cannot use where they are, each with its stand-in.
    pub(crate) copies: [Vec<(Tensor, Vec<u8>)>; 2],
}

// SAFETY: a request only holds addresses. Whoever runs it answers for the accesses.
unsafe impl Send for Request {}

impl Request {
    /// Checks a call by `rank` of `ranks` on its inputs and its outputs, which may be the same.
    ///
    /// A side with a part for each rank is a list of the parts' tensors, or else has each of its
    /// tensors split. A side that this rank has no use for is ignored.
    pub fn new(
        options: &Options<'_>,
        mut sides: [&[Tensor]; 2],
        rank: usize,
        ranks: usize,
    ) -> Result<Self, Refusal> {
        let Options { pattern, root, splits, .. } = *options;
        let last = ranks as i64 - 1;
        require!((0..=last).contains(&root), "the root is {root}, but must be in 0..={last}");
        let parts = pattern.parts(root as usize == rank, ranks);
        for side in 0..2 {
            sides[side] = if parts[side] == 0 { &[] } else { sides[side] };
            require!(parts[side] == 0 || !sides[side].is_empty(), "there is no {}", SIDES[side]);
        }
        let all = || sides.into_iter().flatten();
        let dtype = all().next().expect("a side has a part").dtype;
        for tensor in all() {
            require!(tensor.dtype == dtype, "it has {tensor}, but all tensors must be {dtype}");
            checks::addressable(&tensor.shape, dtype)?;
        }
        let (elem, reduction) = match pattern.reduces() {
            true => reduction(options.reduce_op, dtype)?,
            false => (dtype.elem, Reduction::default()),
        };
        let tensors = (0..2).find(|&side| parts[side] == 1).map_or(1, |side| sides[side].len());
        let is_uneven = pattern == Pattern::AllToAll
            && (sides[0].len() > 1 || splits.iter().any(|rows| !rows.is_empty()));
        let collective = Collective {
            pattern,
            dtype: dtype.name,
            elem,
            reduction,
            root: root as usize,
            tensors,
            lens_elems: Default::default(),
            is_in_place: false,
            is_uneven,
        };
        let mut request =
            Self { collective, addresses: Default::default(), copies: Default::default() };
        for copies_all in [false, true] {
            for side in 0..2 {
                request.cut(side, sides[side], parts[side], splits[side], copies_all)?;
            }
            request.check_lengths(rank)?;
            if !request.overlaps(rank) {
                break;
            }
        }
        Ok(request)
    }

    /// What each pair of ranks must agree on before anything moves, if the fingerprint cannot say.
    pub(crate) fn pair_counts(&self) -> Option<PairCounts> {
        let [sent, expected] = &self.collective.lens_elems;
        let pair = |lens: (&usize, &usize)| [*lens.0, *lens.1].map(|len| PairCount::new(len, ()));
        self.collective.is_uneven.then(|| PairCounts {
            unit: "elements",
            arguments: SIDES,
            by_peer: sent.iter().zip(expected).map(pair).collect(),
        })
    }

    /// Finds the runs of one side.
    fn cut(
        &mut self,
        side: usize,
        tensors: &[Tensor],
        parts: usize,
        split_rows: &[i64],
        copies_all: bool,
    ) -> Result<(), Refusal> {
        let (name, per_part) = (SIDES[side], self.collective.tensors);
        let is_listed = tensors.len() == parts * per_part && split_rows.is_empty();
        require!(
            is_listed || tensors.len() == per_part,
            "its {name} list has {} tensors, but must have {}",
            tensors.len(),
            parts * per_part
        );
        let elem_bytes = self.collective.elem.size_bytes();
        let (mut starts, mut copies) = (SmallVec::<[_; 4]>::new(), Vec::new());
        for tensor in tensors {
            let len_bytes = tensor.shape.iter().product::<usize>() * tensor.dtype.elem.size_bytes();
            let mut start = tensor.data;
            if len_bytes > 0 && (copies_all || !tensor.is_contiguous()) {
                let mut copy = Vec::new();
                let fits = copy.try_reserve_exact(len_bytes).is_ok();
                require!(fits, "there is not enough memory for a contiguous copy of {tensor}");
                start = copy.as_mut_ptr();
                copies.push((tensor.clone(), copy));
            }
            starts.push((start, len_bytes / elem_bytes));
        }
        let (addresses, lens) = (&mut self.addresses[side], &mut self.collective.lens_elems[side]);
        self.copies[side] = copies;
        if is_listed {
            (*addresses, *lens) = starts.into_iter().unzip();
            return Ok(());
        }
        for (tensor, &(_, len_elems)) in tensors.iter().zip(&starts) {
            let by_rows = self.collective.pattern == Pattern::AllToAll;
            let rows = tensor.shape.first().copied().unwrap_or(1);
            let rows = if by_rows { rows } else { len_elems };
            let is_valid = split_rows.len() == parts
                && split_rows.iter().all(|&count| count >= 0)
                && split_rows.iter().map(|&count| count as u128).sum::<u128>() == rows as u128;
            require!(
                is_valid || split_rows.is_empty(),
                "its {name} split sizes are {split_rows:?}, but must be {parts} that add up to the \
                 first dimension of {tensor}"
            );
            require!(
                is_valid || rows.is_multiple_of(parts),
                "its {name} is {tensor}, but must divide equally among the group's {parts} ranks"
            );
        }
        (*addresses, *lens) = Default::default();
        for part in 0..parts {
            for (tensor, (next, len_elems)) in tensors.iter().zip(&mut starts) {
                let row_elems = || *len_elems / tensor.shape.first().map_or(1, |&rows| rows.max(1));
                let split = split_rows.get(part).map(|&rows| rows as usize * row_elems());
                let run_elems = split.unwrap_or(*len_elems / parts);
                addresses.push(*next);
                lens.push(run_elems);
                *next = next.wrapping_add(run_elems * elem_bytes);
            }
        }
        Ok(())
    }

    fn check_lengths(&self, rank: usize) -> Result<(), Refusal> {
        let Collective { pattern, tensors, ref lens_elems, .. } = self.collective;
        let [Some(sent), Some(received)] = [0, 1].map(|side| self.own_runs(side, rank)) else {
            return Ok(());
        };
        let (sent, received) = (&lens_elems[0][sent], &lens_elems[1][received]);
        require!(
            sent == received,
            "this rank's share has {sent:?} elements in the input and {received:?} in the output, \
             but must have as many in both"
        );
        // The other ranks do not learn of the root's lengths.
        for lens in lens_elems.iter().filter(|_| pattern.has_root()) {
            require!(
                lens.chunks(tensors).all(|part| part == sent),
                "its list has tensors of {lens:?} elements, but all must have {sent:?}"
            );
        }
        Ok(())
    }

    /// Notes whether the call is in place, and says whether an output overlaps a run otherwise.
    fn overlaps(&mut self, rank: usize) -> bool {
        let [sent, received] = [0, 1].map(|side| self.own_runs(side, rank).unwrap_or_default());
        let is_in_place =
            !sent.is_empty() && self.addresses[0][sent.clone()] == self.addresses[1][received];
        self.collective.is_in_place = is_in_place;
        let mut runs = SmallVec::<[_; 8]>::new();
        for side in 0..2 {
            let lens = self.collective.lens_elems[side].iter();
            for (index, (start, &len)) in self.addresses[side].iter().zip(lens).enumerate() {
                if len > 0 && !(is_in_place && side == 0 && sent.contains(&index)) {
                    let end = start.addr() + len * self.collective.elem.size_bytes();
                    runs.push((start.addr(), end, side));
                }
            }
        }
        runs.sort_unstable();
        let mut ends = [0; 2];
        runs.into_iter().any(|(start, end, side)| {
            let overlaps = start < ends[1] || side == 1 && start < ends[0];
            ends[side] = ends[side].max(end);
            overlaps
        })
    }

    /// The runs of the part that this rank sends itself, if the side has any.
    fn own_runs(&self, side: usize, rank: usize) -> Option<std::ops::Range<usize>> {
        let tensors = self.collective.tensors;
        let part = rank.checked_rem(self.addresses[side].len() / tensors)?;
        Some(part * tensors..(part + 1) * tensors)
    }
}

/// What to see the elements as, and how to combine them.
fn reduction(name: &str, dtype: DType) -> Result<(Elem, Reduction), Refusal> {
    let reduction = match name {
        "SUM" => Reduction::Sum,
        "AVG" => Reduction::Avg,
        "PRODUCT" => Reduction::Product,
        "MIN" => Reduction::Min,
        "MAX" => Reduction::Max,
        "BAND" => Reduction::And,
        "BOR" => Reduction::Or,
        "BXOR" => Reduction::Xor,
        _ => return Err(Refusal(format!("Cannot use ReduceOp.{name} on CPU tensors"))),
    };
    let is_bitwise = matches!(reduction, Reduction::And | Reduction::Or | Reduction::Xor);
    let is_sum = matches!(reduction, Reduction::Sum | Reduction::Avg);
    let found = match (dtype.name, dtype.elem, reduction) {
        (_, elem, _) if elem.is_float() || elem == Elem::F64 => {
            (!is_bitwise).then_some((elem, reduction))
        }
        ("complex32", ..) => is_sum.then_some((Elem::F16, reduction)),
        ("complex64", ..) => is_sum.then_some((Elem::F32, reduction)),
        ("complex128", ..) => is_sum.then_some((Elem::F64, reduction)),
        (_, _, Reduction::Avg) => None,
        ("bool", _, Reduction::Sum) => Some((Elem::U8, Reduction::Or)),
        ("bool", ..) => Some((Elem::U8, reduction)),
        (_, Elem::Bytes(_), _) => None,
        (_, elem, _) => Some((elem, reduction)),
    };
    found.ok_or_else(|| Refusal(format!("Cannot use ReduceOp.{name} with dtype {dtype}")))
}
