//! What the operators with a dense matmul share: their arguments, operands and product.

use std::fmt;

use super::partials::{Partials, Term};
use super::{quantised, scales};
use crate::builder::{Builder, Format, MatmulExpr, Weight};
use crate::call::checks::{self, require};
use crate::call::{Arguments, Call, Operator, Problem, Refusal, Sample, Shape, Value};
use crate::ir::{Access, Operand, Reduction, Role};
use crate::tensor::{DType, Sharding, Tensor, View};

pub const A: Operand = Operand::rows("a", Access::Read);
pub const B: Operand = Operand::input("b", Role::Weight);
/// It has the result's shape, by broadcasting.
pub const BIAS: Operand = Operand::input("bias", Role::Addend);
pub const A_SCALE: Operand = Operand::input("a_scale", Role::RowScales);
pub const B_SCALE: Operand = Operand::input("b_scale", Role::ColScales);
/// In place of [`B_SCALE`], where `a` holds floats.
pub const GROUP_SCALES: Operand = Operand::input("b_scale", Role::GroupScales);
pub use super::collective::OUT;

/// More chunks than this gain no overlap, and only make the plan large.
const MAX_TURNS: usize = 256;

/// The arguments that describe the product. An operator may lack any but the factors.
#[derive(Clone, Copy)]
pub struct Dense<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub a_scale: Option<&'a Tensor>,
    pub b_scale: Option<&'a Tensor>,
    pub comm_turn: i64,
    pub out_dtype: Option<DType>,
}

impl<'a> Dense<'a> {
    pub fn new(arguments: &'a Arguments) -> Self {
        Self {
            a: arguments.tensor("a"),
            b: arguments.tensor("b"),
            bias: arguments.optional_tensor("bias"),
            a_scale: arguments.optional_tensor("a_scale"),
            b_scale: arguments.optional_tensor("b_scale"),
            comm_turn: if let &Value::Int(turns) = arguments.get("comm_turn") { turns } else { 0 },
            out_dtype: arguments.optional_dtype("out_dtype"),
        }
    }

    /// Checks the shared arguments, where `depth_shards` ranks' columns of `a` are joined, and
    /// `col_shards` ranks' columns of `b`.
    pub fn check(&self, depth_shards: usize, col_shards: usize) -> Result<(), Refusal> {
        let Self { a, b, bias, a_scale, b_scale, comm_turn, .. } = *self;
        require!(
            a.shape.len() >= 2,
            "a has shape {:?}, but must be [..., K] with two or more dimensions",
            a.shape
        );
        let k = a.shape[a.shape.len() - 1].saturating_mul(depth_shards);
        let is_quantised = self.is_quantised();
        let rows = quantised::stored_rows(("b", b), b_scale.is_some(), ("a", a.dtype), k)?;
        require!(
            b.shape.len() == 2 && b.shape[0] == rows,
            "b has shape {:?}, but must be [{rows}, N] to multiply a of shape {:?}",
            b.shape,
            a.shape
        );
        require!(
            a.dtype.is_float() || a.dtype == DType::I8,
            "a has dtype {}, but must be float16, bfloat16, float32 or int8",
            a.dtype
        );
        require!(
            is_quantised || b.dtype == a.dtype,
            "b has dtype {}, but must be {} like a",
            b.dtype,
            a.dtype
        );
        let out_dtype = self.out_dtype();
        require!(
            out_dtype.is_float(),
            "out_dtype is {out_dtype}, but must be float16, bfloat16 or float32"
        );
        scales::check(a, b, a_scale, b_scale.filter(|_| !is_quantised))?;
        for (name, tensor) in [("b", b)].into_iter().chain(bias.map(|bias| ("bias", bias))) {
            checks::same_device(name, tensor, "a", a)?;
        }
        if let Some(scale) = b_scale.filter(|_| is_quantised) {
            quantised::check("b_scale", scale, b, a.dtype)?;
        }
        if let Some(bias) = bias {
            let cols = b.shape[1].saturating_mul(col_shards);
            require!(
                bias.shape[..] == [cols],
                "bias has shape {:?}, but must be [{cols}], one entry for each column of the result",
                bias.shape
            );
            require!(
                bias.dtype == out_dtype
                    || bias.dtype.is_float() && [bias.dtype, DType::I8].contains(&a.dtype),
                "bias has dtype {}, but must be {out_dtype} like the result",
                bias.dtype
            );
        }
        require!(
            comm_turn >= 0,
            "comm_turn is {comm_turn}, but must be a number of chunks, or 0 for the planner's choice"
        );
        Ok(())
    }

    /// Whether `a` holds floats and `b` integers.
    pub fn is_quantised(&self) -> bool {
        quantised::is_quantised(self.b, self.a.dtype)
    }

    pub fn out_dtype(&self) -> DType {
        self.out_dtype.unwrap_or(if self.a.dtype == DType::I8 { DType::BF16 } else { self.a.dtype })
    }

    /// A call with these operands, and `out`.
    pub fn call(
        &self,
        operator: &'static Operator,
        terms: fmt::Arguments<'_>,
        a_sharding: Option<Sharding>,
        out: View,
    ) -> Call {
        let mut call = Call::new(operator, self.a.device, terms);
        call.problem.turns = (self.comm_turn as usize).min(MAX_TURNS);
        call.bind(A, View::rows_of(self.a, a_sharding));
        call.bind(B, View::rows_of(self.b, None));
        if let Some(bias) = self.bias {
            call.bind(BIAS, View::repeated(bias, out.rows.count()));
        }
        if let Some(scale) = self.a_scale {
            let column = scales::spread(scale, self.a, self.a.shape.len() - 1);
            call.bind(A_SCALE, View::rows_of(&column, a_sharding));
        }
        if let Some(scale) = self.b_scale.filter(|_| self.is_quantised()) {
            call.bind(GROUP_SCALES, quantised::view(scale, self.b));
        } else if let Some(scale) = self.b_scale {
            call.bind(B_SCALE, View::rows_of(&scales::spread(scale, self.b, 0), None));
        }
        call.bind(OUT, out);
        call
    }
}

/// The part of a fingerprint that these arguments make.
impl fmt::Display for Dense<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a={}, b={}, ", self.a, self.b)?;
        if let Some(bias) = &self.bias {
            write!(f, "bias={bias}, ")?;
        }
        for (name, scale) in [("a_scale", &self.a_scale), ("b_scale", &self.b_scale)] {
            match scale {
                Some(scale) if self.is_quantised() => write!(f, "{name}={scale}, ")?,
                // It is spread over its rows or columns, so each rank may give it in any form.
                Some(_) => write!(f, "{name}=given, ")?,
                None => {}
            }
        }
        write!(f, "comm_turn={}, out_dtype={}", self.comm_turn, self.out_dtype())
    }
}

/// The shape of `a @ b`.
pub fn product_shape(arguments: &Arguments) -> Shape {
    Shape::of(arguments, "a").times(&Shape::of(arguments, "b"))
}

/// The reduction of products that `reduce_op` names.
pub fn reduction(reduce_op: &str) -> Result<Reduction, Refusal> {
    require!(
        matches!(reduce_op, "sum" | "avg"),
        "reduce_op is {reduce_op:?}, but must be \"sum\" or \"avg\""
    );
    Ok(if reduce_op == "avg" { Reduction::Avg } else { Reduction::Sum })
}

/// This rank's `a @ b`, scaled, plus its bias.
pub fn biased_product(plan: &Builder) -> MatmulExpr {
    let (a, b) = (plan.operand(A), Weight::new(plan.operand(B), plan.optional(GROUP_SCALES)));
    let format = plan.optional(B_SCALE).map_or(b.format, Format::ColScaled);
    let b = Weight { format, ..b };
    MatmulExpr { a, b, row_scales: plan.optional(A_SCALE), addend: plan.optional(BIAS) }
}

/// All ranks' products combined. The bias is added once, after that.
pub fn partials(plan: &Builder, reduction: Reduction) -> Partials {
    let mut product = biased_product(plan);
    let bias = product.addend.take();
    Partials { term: Term::Product(product), reduction, bias, out: plan.operand(OUT) }
}

/// For operators whose ranks need not agree on whether there is a bias.
pub fn drop_bias(problem: &mut Problem) {
    problem.operands.0.retain(|entry| entry.0 != BIAS);
}

/// Made-up arguments, with an `a` of that shape.
pub fn sample(sample: &Sample, a: [usize; 2]) -> Arguments {
    let (n, is_int8) = (sample.n, sample.dtype == DType::I8);
    let bias = Tensor::meta(if is_int8 { DType::BF16 } else { sample.dtype }, &[n]);
    let scale = |len| is_int8.then(|| Tensor::meta(DType::F32, &[len]));
    Arguments::default()
        .with("a", sample.tensor(&a))
        .with("b", sample.tensor(&[sample.k, n]))
        .with("bias", sample.bias.then_some(bias))
        .with("a_scale", scale(a[0]))
        .with("b_scale", scale(n))
        .with("comm_turn", sample.comm_turn)
}
