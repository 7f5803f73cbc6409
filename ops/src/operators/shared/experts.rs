//! What `alltoallv_grouped_matmul` and `grouped_matmul_alltoallv` share.
//!
//! Rows have two orders. At home they follow the counts: by rank, then by expert. At the experts
//! they go by expert, then by the rank that they belong to.

use smallvec::smallvec;

use super::dense::{A, B, OUT};
use crate::builder::{Builder, MatmulExpr, Weight};
use crate::call::checks::{self, require};
use crate::call::{
    Arguments, Call, Extent, Halves, PairCount, PairCounts, Problem, Refusal, Routing, Sample,
    Shape,
};
use crate::ir::{Access, Operand, Region, Span};
use crate::tensor::{Tensor, View};

/// The rows of `a` that reached this rank, or the products that wait to leave it.
pub const EXCHANGED: Operand = Operand::rows("exchanged", Access::Write);

/// The arguments of either half, once they are known to be valid.
pub struct Experts<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub sent: Counts<'a>,
    pub received: Counts<'a>,
}

impl<'a> Experts<'a> {
    pub fn check(arguments: &'a Arguments, ranks: usize) -> Result<Self, Refusal> {
        let (a, b) = (arguments.tensor("a"), arguments.tensor("b"));
        require!(a.shape.len() == 2, "a has shape {:?}, but must be [rows, K]", a.shape);
        require!(
            b.shape.len() == 3 && b.shape[0] > 0 && b.shape[1] == a.shape[1],
            "b has shape {:?}, but must be [E, {}, N], with one or more experts, to multiply a of \
             shape {:?}",
            b.shape,
            a.shape[1],
            a.shape
        );
        checks::float("a", a.dtype)?;
        require!(b.dtype == a.dtype, "b has dtype {}, but must be {} like a", b.dtype, a.dtype);
        checks::same_device("b", b, "a", a)?;
        let counts = |name| Counts::new(name, arguments.ints(name), ranks, b.shape[0]);
        let (sent, received) = (counts("send_counts")?, counts("recv_counts")?);
        require!(
            sent.rows == a.shape[0],
            "send_counts add up to {}, but must add up to the {} rows of a",
            sent.rows,
            a.shape[0]
        );
        Ok(Self { a, b, sent, received })
    }

    pub fn bind(&self, mut call: Call, routing: Routing, exchanged: &Tensor, out: &Tensor) -> Call {
        call.bind(A, View::new(self.a, 1, None));
        call.bind(B, View::new(self.b, 2, None));
        call.bind(EXCHANGED, View::new(exchanged, 1, None));
        call.bind(OUT, View::new(out, 1, None));
        call.problem.routing = Some(routing);

        let pair_count =
            |counts: &[i64]| PairCount::new(counts.iter().sum::<i64>() as usize, counts);
        let [sent, received] = [self.sent.entries, self.received.entries]
            .map(|all| all.chunks(self.b.shape[0]).map(pair_count));
        let by_peer = sent.zip(received).map(<[_; 2]>::from).collect();
        let arguments = ["send_counts", "recv_counts"];
        call.pair_counts = Some(PairCounts { unit: "rows", arguments, by_peer });
        call
    }
}

/// As many rows as the list called `counts` adds up to, as long as those of the tensor `like`.
pub fn shape(arguments: &Arguments, counts: &'static str, like: &'static str) -> Shape {
    Shape(smallvec![Extent::Sum(counts), Extent::Zero]).times(&Shape::of(arguments, like))
}

/// Multiplies each expert's rows of `src` by its weight.
pub fn multiply(plan: &mut Builder, problem: &Problem, src: Region, dst: Region) {
    let (weights, depth) = (Weight::new(plan.operand(B), None), src.width());
    let experts = problem.routing.iter().flat_map(|routing| &routing.experts);
    for (expert, &rows) in experts.enumerate().filter(|(_, rows)| rows.len > 0) {
        let weight = weights.rows(Span { start: expert * depth, len: depth });
        plan.matmul(MatmulExpr::new(src.rows(rows), weight), dst.rows(rows));
    }
}

/// The same call with no rows to exchange, and with none to multiply.
pub fn halves(problem: &Problem) -> Halves {
    let [mut matmul, mut communication] = [problem.clone(), problem.clone()];
    if let Some(routing) = &mut matmul.routing {
        (routing.sends, routing.receives) = (vec![Vec::new()], vec![Vec::new()]);
    }
    communication.routing.iter_mut().for_each(|routing| routing.experts.clear());
    Halves { matmul, communication }
}

/// Every rank spreads its rows over every rank's experts in the same even way.
pub fn sample(sample: &Sample) -> Result<Arguments, Refusal> {
    let Sample { m, k, n, experts, ranks, .. } = *sample;
    let rows = sample.share("m", m)?;
    let count = |index| (rows / experts + usize::from(index % experts < rows % experts)) as i64;
    let counts: Vec<_> = (0..ranks * experts).map(count).collect();
    Ok(Arguments::default()
        .with("a", sample.tensor(&[m, k]))
        .with("b", sample.tensor(&[experts, k, n]))
        .with("send_counts", &counts[..])
        .with("recv_counts", &counts[..]))
}

/// A valid list of counts, rank-major.
pub struct Counts<'a> {
    entries: &'a [i64],
    experts: usize,
    /// Their sum.
    rows: usize,
}

impl<'a> Counts<'a> {
    fn new(name: &str, entries: &'a [i64], ranks: usize, experts: usize) -> Result<Self, Refusal> {
        require!(
            entries.len() == ranks.saturating_mul(experts),
            "{name} has {} entries, but must have one for each of {ranks} ranks x {experts} experts",
            entries.len()
        );
        if let Some(index) = entries.iter().position(|&count| count < 0) {
            return Err(Refusal(format!(
                "{name}[{index}] is {}, but must be 0 or more",
                entries[index]
            )));
        }
        let rows = entries.iter().fold(0, |sum: usize, &count| sum.saturating_add(count as usize));
        require!(rows < 1 << 56, "{name} add up to more rows than can be addressed");
        Ok(Self { entries, experts, rows })
    }

    /// Each rank's rows, expert by expert, in the order at home.
    pub fn at_home(&self) -> Vec<Vec<Span>> {
        let mut next_row = 0;
        let spans = |counts: &[i64]| counts.iter().map(|&len| take(&mut next_row, len)).collect();
        self.entries.chunks(self.experts).map(spans).collect()
    }

    /// The same in the order at the experts, and each expert's rows.
    pub fn at_experts(&self) -> (Vec<Vec<Span>>, Vec<Span>) {
        let mut by_rank = vec![Vec::new(); self.entries.len() / self.experts];
        let mut next_row = 0;
        let rows_of = |expert| {
            let start = next_row;
            for (spans, counts) in by_rank.iter_mut().zip(self.entries.chunks(self.experts)) {
                spans.push(take(&mut next_row, counts[expert]));
            }
            Span { start, len: next_row - start }
        };
        let by_expert = (0..self.experts).map(rows_of).collect();
        (by_rank, by_expert)
    }
}

fn take(next_row: &mut usize, count: i64) -> Span {
    let span = Span { start: *next_row, len: count as usize };
    *next_row = span.end();
    span
}
