//! An operator's definition, and the call that it makes of valid arguments.

use std::fmt;
use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

use super::arguments::{Arguments, Value};
use super::checks::Refusal;
use super::context::{Allocator, Context};
use super::pair_counts::PairCounts;
use super::problem::Problem;
use super::sample::Sample;
use super::schema::Parameter;
use super::shapes::Results;
use super::survey::Survey;
use crate::builder::Builder;
use crate::ir::{Elem, Operand, Profile, Quantised, QuantisedWeights};
use crate::tensor::{Device, View};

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
    /// Its quantised weights, and how many matmuls a plan has with each if they are experts, else 0.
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
