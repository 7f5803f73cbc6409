//! An operator's definition, and the forms that a call takes on its way to a plan.

use std::fmt;
use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

use super::arguments::{Arguments, Value};
use super::checks::Refusal;
use super::context::{Allocator, Context};
use super::pair_counts::PairCounts;
use super::sample::Sample;
use super::schema::Parameter;
use super::shapes::Results;
use super::survey::Survey;
use crate::builder::Builder;
use crate::ir::{
    Access, Activation, Elem, Matrix, Operand, Operands, Plan, Profile, Quantised,
    QuantisedWeights, Reduction, Span, TopK, UnpackRing,
};
use crate::tensor::{Device, View};

/// The most steps that unpack or multiply experts in one rank's plan, counted generously.
const MAX_EXPERT_STEPS: f64 = (1 << 18) as f64;

/// All that the rest of the program knows about an operator.
pub struct Operator {
    /// Its name in `torch.ops.shmem`.
    pub name: &'static str,
    /// Its schema in torch, after the name.
    pub schema: &'static str,
    /// Whether the caller may give the first result's tensor, as `out`.
    pub takes_out: bool,
    /// The input that `out` may be.
    pub(crate) in_place: Option<&'static str>,
    /// The tensors whose values decide the plan, and so are passed as [`super::Indices`].
    pub index_arguments: &'static [&'static str],
    /// What ranks must tell each other before they can size a call.
    pub(crate) survey: Option<Survey>,
    /// The shapes and types of its results, whether or not the arguments are valid.
    pub results: fn(&Arguments) -> Results,
    /// Checks the arguments, asks for the results, and sees each tensor as a matrix.
    pub(crate) prepare: fn(&mut Context) -> Result<Call, Refusal>,
    /// The program that one rank would run on one core.
    pub(crate) planner: fn(&mut Builder, &Problem),
    /// Its quantised weights, and if it has experts, how many matmuls a plan has with each weight.
    pub(crate) quantised: fn(&Problem, &Profile) -> (QuantisedWeights, usize),
    /// Removes from a problem what may differ between ranks, so that all tune for the same one.
    pub(crate) normalise: fn(&mut Problem),
    /// What a fused call stands for. A plain collective has none.
    pub(crate) halves: Option<fn(&Problem) -> Halves>,
    /// Makes up the arguments that differ from their defaults.
    pub(crate) sample: fn(&Sample) -> Result<Arguments, Refusal>,
}

/// The two calls that the cost model compares a fused one with.
pub struct Halves {
    /// One rank's products, for a group of one.
    pub matmul: Problem,
    /// The collective that moves the same data.
    pub communication: Problem,
}

impl Operator {
    /// The usual values of the optional fields.
    pub(crate) const USUAL: Self = Self {
        name: "",
        schema: "",
        takes_out: false,
        in_place: None,
        index_arguments: &[],
        survey: None,
        results: |_| Results::new(),
        prepare: |_| unreachable!("every operator has its own"),
        planner: |_, _| unreachable!("every operator has its own"),
        quantised: |problem, _| ([Quantised::only(&problem.operands), None], 0),
        normalise: |_| {},
        halves: None,
        sample: |_| unreachable!("every operator has its own"),
    };

    /// Its parameters, in the schema's order.
    pub fn parameters(&self) -> impl Iterator<Item = Parameter> + use<> {
        Parameter::list(self.schema)
    }

    /// `given`, with defaults for the rest.
    pub fn complete(&self, mut given: Arguments) -> Arguments {
        for parameter in self.parameters() {
            if matches!(given.get(parameter.name), Value::None) {
                given = given.with(parameter.name, parameter.default());
            }
        }
        given
    }

    /// The arguments of a made-up call, on tensors without memory. They suit every rank.
    pub fn sample(&self, sample: &Sample) -> Result<Arguments, Refusal> {
        (self.sample)(sample).map(|given| self.complete(given))
    }

    /// Checks a call by `rank` of `ranks`, and allocates its results if it is valid.
    pub fn check(
        &self,
        arguments: &Arguments,
        rank: usize,
        ranks: usize,
        allocator: &mut dyn Allocator,
    ) -> Result<Call, Refusal> {
        let device = arguments.tensors().next().expect("a tensor comes first").1.device;
        let Self { results, in_place, .. } = *self;
        let context = Context { rank, ranks, arguments, device, results, in_place, allocator };
        (self.prepare)(&mut { context })
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl PartialEq for Operator {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Operator {}

impl Hash for Operator {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// Which rows one rank exchanges with each rank, itself included. The two ends of a pair list as
/// many rows, and where they are one rank, spans of the same lengths.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    /// For each rank, the rows that go to it.
    pub sends: Vec<Vec<Span>>,
    /// For each rank, where its rows land.
    pub receives: Vec<Vec<Span>>,
    /// The rows that each expert multiplies. The weight stacks the experts'.
    pub experts: Vec<Span>,
}

/// All that a plan depends on, besides the profile and the rank. Strides are not part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// Whose planner it is for.
    pub operator: &'static Operator,
    /// The matrices.
    pub operands: Operands,
    /// How ranks' terms combine, if they do.
    pub reduction: Option<Reduction>,
    /// The fewest chunks to cut each rank's rows into, or 0 to let the planner choose.
    pub turns: usize,
    /// The bits of the `f32` that a norm adds to its mean square.
    pub eps_bits: u32,
    /// This rank's routing, if the operator has one.
    pub routing: Option<Routing>,
    /// The bounds of a routing that the plan itself works out.
    pub top_k: Option<TopK>,
    /// What its gate passes through, if it has one.
    pub activation: Option<Activation>,
}

impl Problem {
    /// A problem with those operands and no options.
    pub fn new(operator: &'static Operator, operands: &[(Operand, Matrix)]) -> Self {
        let operands = Operands(SmallVec::from_slice(operands));
        Self {
            operator,
            operands,
            reduction: None,
            turns: 0,
            eps_bits: 0,
            routing: None,
            top_k: None,
            activation: None,
        }
    }

    /// Why the NPU's kernel cannot run it.
    pub fn npu_obstacle(&self, profile: &Profile) -> Option<&'static str> {
        if self.operands.has_group_scales() {
            return self.unpacking_obstacle(profile);
        }
        let (weight, first) = (self.operands.weight(), self.operands.0[0].1);
        if weight.is_some_and(|weight| !matches!(weight.elem, Elem::F16 | Elem::BF16 | Elem::I8)) {
            return Some("the NPU kernel multiplies only float16, bfloat16 and int8");
        }
        (self.reduction.is_some() && weight.is_none() && !first.elem.is_float())
            .then_some("the NPU kernel reduces only float16, bfloat16 and float32")
    }

    /// The same with quantised weights. The first operand has the type of the rows that they multiply.
    fn unpacking_obstacle(&self, profile: &Profile) -> Option<&'static str> {
        let a = self.operands.0[0].1;
        if a.elem == Elem::F32 {
            return Some(
                "the NPU kernel multiplies only float16 and bfloat16 by quantised weights",
            );
        }
        let (weights, matmuls) = (self.operator.quantised)(self, profile);
        let ring = UnpackRing::for_weights(weights, profile)?;
        // For each rank, experts need a ring of stages for ids, and two each for tokens and results.
        let rings = self.top_k.map_or(0, |top_k| 5 * top_k.ranks);
        let messages_bytes = rings * profile.depth * profile.stage_align_bytes;
        if !ring.fits() || ring.size_bytes() + messages_bytes > profile.bank_bytes {
            return Some("SHMEM_OPS_WORKSPACE_MB has no room to unpack a weight of so many rows");
        }
        if weights.iter().flatten().any(|weight| weight.splits_bytes) {
            return Some("the NPU kernel unpacks int4 only in groups of an even number of rows");
        }
        // Every expert has steps of its own, whether or not it gets rows.
        let steps = |weight: &Quantised| {
            let lanes = (weight.depth / profile.granule).clamp(1, profile.cube_lanes);
            matmuls as f64 * weight.cols.div_ceil(ring.cols) as f64 * (1 + lanes) as f64
        };
        (weights.iter().flatten().map(steps).sum::<f64>() > MAX_EXPERT_STEPS).then_some(
            "the NPU kernel would take too many steps to unpack so many experts of that size",
        )
    }

    /// The plan of `rank`. Ranks need not compare plans: the same problem gives ones that match.
    pub fn plan(&self, profile: &Profile, rank: usize) -> Plan {
        let ring = UnpackRing::for_weights((self.operator.quantised)(self, profile).0, profile);
        let mut builder = Builder::new(&self.operands, self.turns, ring, profile, rank);
        let is_result = |(operand, matrix): &(Operand, Matrix)| {
            operand.access != Access::Read && matrix.size_bytes() > 0
        };
        // Without a routing, a rank that has no results has nothing to send either.
        if self.routing.is_some() || self.operands.0.iter().any(is_result) {
            (self.operator.planner)(&mut builder, self);
        }
        builder.finish()
    }
}

/// A valid call, with its results allocated and its tensors seen as matrices.
pub struct Call {
    /// What must be the same on every rank, as text that an error can quote.
    pub fingerprint: String,
    /// Where its tensors are.
    pub device: Device,
    /// What the planner needs to know.
    pub problem: Problem,
    /// Where each of the problem's operands is.
    pub views: SmallVec<[View; 5]>,
    /// What each pair of ranks must agree on before anything moves.
    pub(crate) pair_counts: Option<PairCounts>,
    /// The memory of its [`crate::ir::Role::HostTable`], if it has one.
    pub(crate) host_table: Vec<i32>,
}

impl Call {
    /// A call without operands yet, whose ranks must agree on `terms`.
    pub(crate) fn new(operator: &'static Operator, device: Device, terms: fmt::Arguments) -> Self {
        // Room for a usual one, so that it is not grown piece by piece.
        let mut fingerprint = String::with_capacity(256);
        fmt::write(&mut fingerprint, format_args!("{}({terms}) on {}", operator.name, device.kind))
            .expect("a string takes any text");
        let problem = Problem::new(operator, &[]);
        Self {
            fingerprint,
            device,
            problem,
            views: SmallVec::new(),
            pair_counts: None,
            host_table: Vec::new(),
        }
    }

    /// Checks that all pairs of ranks agree on their routing, which must come before anything moves.
    /// `gather` is a call with this one's fingerprint, which joins every rank's bytes.
    pub fn validate(
        &self,
        gather: impl FnOnce(&[u8]) -> shmem_symm::Result<Vec<u8>>,
    ) -> shmem_symm::Result<()> {
        self.pair_counts.as_ref().map_or(Ok(()), |counts| counts.validate(gather))
    }

    pub(crate) fn bind_host_table(&mut self, operand: Operand, words: Vec<i32>) {
        self.host_table = words;
        let data = self.host_table.as_mut_ptr().cast();
        self.bind(operand, View::row(data, Elem::I32, self.host_table.len()));
    }

    pub(crate) fn bind(&mut self, operand: Operand, view: View) {
        self.problem.operands.0.push((operand, view.matrix()));
        self.views.push(view);
    }
}
