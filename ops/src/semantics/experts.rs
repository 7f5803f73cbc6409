//! The two halves of an expert-parallel layer.
//!
//! Rows have two orders. At home they follow the counts: by rank, then by expert. At the experts
//! they go by expert, then by the rank that they belong to.

use super::checks::{self, require};
use super::{Call, Context, Experts, Refusal};
use crate::semantics::pair_counts::{PairCount, PairCounts};
use crate::tensor::view::View;
use crate::tensor::{Dims, Tensor};
use crate::{Operand, Pattern, Routing, Span};

pub fn alltoallv_grouped_matmul(
    context: &mut Context,
    experts: &Experts,
    exchange_output: bool,
) -> Result<Call, Refusal> {
    let Experts { a, b, .. } = experts;
    let [sent, received] = experts.check(context.ranks)?;
    let out = context.result(received.shape(b.shape[2]), a.dtype, a.device)?;
    let arrivals = context.exchanged(received.shape(b.shape[1]), a, exchange_output)?;

    let (receives, by_expert) = received.at_experts();
    let routing = Routing { sends: sent.at_home(), receives, experts: by_expert };
    let fingerprint = format_args!(
        "alltoallv_grouped_matmul(b={b}, exchange_output={exchange_output}) on {}",
        a.device.kind
    );
    let call = Call::new(Pattern::RoutedMatmul, a.device, fingerprint);
    Ok(experts.bind(call, routing, &arrivals, &out))
}

pub fn grouped_matmul_alltoallv(context: &mut Context, experts: &Experts) -> Result<Call, Refusal> {
    let Experts { a, b, .. } = experts;
    let [sent, received] = experts.check(context.ranks)?;
    let out = context.result(received.shape(b.shape[2]), a.dtype, a.device)?;
    let products = context.result(sent.shape(b.shape[2]), a.dtype, a.device)?;

    let (sends, by_expert) = sent.at_experts();
    let routing = Routing { sends, receives: received.at_home(), experts: by_expert };
    let fingerprint = format_args!("grouped_matmul_alltoallv(b={b}) on {}", a.device.kind);
    let call = Call::new(Pattern::MatmulRouted, a.device, fingerprint);
    Ok(experts.bind(call, routing, &products, &out))
}

impl Experts<'_> {
    /// The counts that are sent and received, if the arguments are valid.
    fn check(&self, ranks: usize) -> Result<[Counts<'_>; 2], Refusal> {
        let Self { a, b, .. } = self;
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
        checks::beside("b", b, "a", a)?;
        let sent = Counts::new("send_counts", self.send_counts, ranks, b.shape[0])?;
        let received = Counts::new("recv_counts", self.recv_counts, ranks, b.shape[0])?;
        require!(
            sent.rows == a.shape[0],
            "send_counts add up to {}, but must add up to the {} rows of a",
            sent.rows,
            a.shape[0]
        );
        Ok([sent, received])
    }

    fn bind(&self, mut call: Call, routing: Routing, exchanged: &Tensor, out: &Tensor) -> Call {
        call.bind(Operand::A, View::new(&self.a, 1, None));
        call.bind(Operand::B, View::new(&self.b, 2, None));
        call.bind(Operand::Exchanged, View::new(exchanged, 1, None));
        call.bind(Operand::Out, View::new(out, 1, None));
        call.routing = Some(routing);

        let pledge = |counts: &[i64]| PairCount::new(counts.iter().sum::<i64>() as usize, counts);
        let [sent, received] =
            [self.send_counts, self.recv_counts].map(|all| all.chunks(self.b.shape[0]).map(pledge));
        let by_peer = sent.zip(received).map(<[_; 2]>::from).collect();
        let arguments = ["send_counts", "recv_counts"];
        call.pair_counts = Some(PairCounts { unit: "rows", arguments, by_peer });
        call
    }
}

/// A valid list of counts, rank-major.
struct Counts<'a> {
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

    fn shape(&self, cols: usize) -> Dims {
        Dims::from_slice(&[self.rows, cols])
    }

    /// Each rank's rows, expert by expert, in the order at home.
    fn at_home(&self) -> Vec<Vec<Span>> {
        let mut next_row = 0;
        let spans = |counts: &[i64]| counts.iter().map(|&len| take(&mut next_row, len)).collect();
        self.entries.chunks(self.experts).map(spans).collect()
    }

    /// The same in the order at the experts, and each expert's rows.
    fn at_experts(&self) -> (Vec<Vec<Span>>, Vec<Span>) {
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
