//! The element-wise parts of a mixture of experts: a gated activation, and a weighted sum of rows.

use std::cell::RefCell;
use std::ops::Range;

use crate::mat::{even_step, pieces};
use crate::simd::Simd;
use crate::{Axis, Elem, Mat, MatMut, reduce};

/// The columns of a gated tile whose sums are held at once.
const GATED_COLS: usize = 512;

/// What the gate of a gated MLP passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "these are torch's names")]
pub enum Activation {
    Silu,
    Gelu,
    Relu,
}

thread_local! {
    static SUMS: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// Computes `dst = activation(gate) * up` in f32, and rounds once. `product(half, cols, sums)` must
/// fill `sums` with those columns of the gate if `half` is 0, and else of `up`.
pub fn gated(
    activation: Activation,
    dst: MatMut<'_>,
    product: impl Fn(usize, Range<usize>, MatMut<'_>),
) {
    let (m, n) = dst.shape();
    if m == 0 || n == 0 {
        return;
    }
    SUMS.with_borrow_mut(|sums| {
        for cols in pieces(0..n, even_step(n, GATED_COLS, 64)) {
            let (down, across) = (Axis::strided(m, cols.len()), Axis::strided(cols.len(), 1));
            let elems = m * cols.len();
            sums.resize(sums.len().max(2 * elems), 0.0);
            let (gate, up) = sums[..2 * elems].split_at_mut(elems);
            product(0, cols.clone(), MatMut::new(gate, down, across));
            product(1, cols.clone(), MatMut::new(up, down, across));
            crate::engine::isas()[0].gate(activation, gate, up);
            reduce(&[Mat::new(gate, down, across)], 1.0, None, dst.block(0..m, cols));
        }
    });
}

/// The compiler vectorises these loops, and fuses nothing, so every CPU gives the same bits.
#[inline(always)]
pub(crate) fn apply_gate(activation: Activation, gate: &mut [f32], up: &[f32]) {
    macro_rules! apply {
        ($function:ident) => {
            for (gate, up) in gate.iter_mut().zip(up) {
                *gate = $function(*gate) * up;
            }
        };
    }
    match activation {
        Activation::Silu => apply!(silu),
        Activation::Gelu => apply!(gelu),
        Activation::Relu => apply!(relu),
    }
}

#[inline(always)]
fn relu(x: f32) -> f32 {
    if x < 0.0 { 0.0 } else { x }
}

#[inline(always)]
fn silu(x: f32) -> f32 {
    let small = exp_of_negative(-x.abs());
    x * (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// By formula 7.1.26 of Abramowitz and Stegun, whose error in erf is below 1.5e-7.
#[inline(always)]
fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let series = t
        * (0.254_829_6
            + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * exp_of_negative(-0.5 * x * x);
    x * (if x < 0.0 { tail } else { 1.0 - tail })
}

/// `2^n * e^r` with a small r, by Taylor's series. It is 0 where the result would be denormal.
#[inline(always)]
fn exp_of_negative(x: f32) -> f32 {
    /// Adding this rounds to an integer, which is then in the sum's low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = shifted - ROUNDER;
    // ln 2 in two parts, of which the first times n is exact.
    let r = x - n * 0.693_359_4 + n * 2.121_944_4e-4;
    let high = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * high)));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

/// Row t of `dst` is the sum over j of `weights[t, j] * src[t * k + j]`, in f32 and in that order,
/// but for the slots `t * k + j` whose id is negative.
///
/// # Panics
/// If the shapes do not fit together, or `src` and `dst` are not contiguous rows of one float type.
pub fn weighted_sum(src: Mat<'_>, ids: &[i32], weights: Mat<'_>, dst: MatMut<'_>) {
    let (tokens, k) = weights.shape();
    let mut factors = vec![0.0; tokens * k];
    let widened = MatMut::new(&mut factors, Axis::strided(tokens, k), Axis::strided(k, 1));
    reduce(&[weights], 1.0, None, widened);
    crate::engine::isas()[0].weighted_sum(src, &ids[..tokens * k], &factors, dst);
}

/// Each product is rounded before it is added, so every CPU gives the same bits.
pub(crate) fn weighted_sum_with<S: Simd>(
    simd: S,
    src: Mat<'_>,
    ids: &[i32],
    factors: &[f32],
    dst: MatMut<'_>,
) {
    let (tokens, width) = dst.shape();
    if tokens == 0 || width == 0 {
        return;
    }
    let (k, elem) = (ids.len() / tokens, dst.elem());
    assert!(src.shape() == (tokens * k, width) && src.elem() == elem && elem.is_float());
    assert!(dst.cols().is_contiguous() && (k == 0 || src.cols().is_contiguous()));
    let mut terms = Vec::with_capacity(k);
    for token in 0..tokens {
        let slots = (token * k..).take(k).filter(|&slot| ids[slot] >= 0);
        terms.clear();
        terms.extend(slots.map(|slot| (src.at(slot, 0), factors[slot])));
        // SAFETY: these are contiguous rows of `width` elements of that type, as asserted.
        simd.enter(
            #[inline(always)]
            || unsafe {
                match elem {
                    Elem::F16 => sum_row(simd, Elem::F16, &terms, dst.at(token, 0), width),
                    Elem::BF16 => sum_row(simd, Elem::BF16, &terms, dst.at(token, 0), width),
                    _ => sum_row(simd, Elem::F32, &terms, dst.at(token, 0), width),
                }
            },
        );
    }
}

/// # Safety
/// `dst` and each term's row have `width` elements of type `elem`.
#[inline(always)]
unsafe fn sum_row<S: Simd>(
    simd: S,
    elem: Elem,
    terms: &[(*const u8, f32)],
    dst: *mut u8,
    width: usize,
) {
    for start in (0..width).step_by(S::LANES) {
        let (offset_bytes, count) = (start * elem.size_bytes(), S::LANES.min(width - start));
        let mut sum = simd.splat(0.0);
        // SAFETY: `count` elements are left of each row.
        unsafe {
            for &(row, factor) in terms {
                let term = simd.load(elem, row.add(offset_bytes), count);
                sum = simd.add(sum, simd.mul_add(term, simd.splat(factor), simd.splat(-0.0)));
            }
            simd.store(elem, dst.add(offset_bytes), count, simd.unify_nans(sum));
        }
    }
}
