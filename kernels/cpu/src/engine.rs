//! The engines, and which of them this CPU runs.

use std::sync::LazyLock;

use half::{bf16, f16};

use crate::copy::copy_with;
use crate::experts::{Activation, apply_gate, weighted_sum_with};
use crate::matmul::{self, Factors, Order, Widened};
use crate::reduce::reduce_with;
use crate::simd::{self, Simd};
use crate::{Elem, GroupScales, Mat, MatMut, Scales, Tile, int8};

/// A way to multiply tiles.
pub trait Engine: Send + Sync {
    /// A short name, such as `"avx2"`.
    fn name(&self) -> &'static str;

    /// Computes `c = a @ b + addend`, accumulating in f32 and rounding once, to nearest even.
    ///
    /// # Panics
    /// If the shapes or types do not fit together.
    fn matmul(&self, tile: Tile<'_>);

    /// The same for a quantised `b`, of which no more than a block is ever held as floats.
    ///
    /// # Panics
    /// If the shapes or types do not fit together.
    fn matmul_quantised(&self, tile: Tile<'_>, scales: GroupScales<'_>) {
        isas()[0].matmul_quantised(tile, scales);
    }

    /// The form of this engine that adds each result's products to its addend in the order of K. No
    /// bit then depends on the tile's shape or strides, or on a cut along K at a multiple of two
    /// whose sums are handed on in f32.
    fn batch_invariant(&self) -> &dyn Engine {
        engines()[0].batch_invariant()
    }

    /// Computes `c = (a @ b) * scales + addend` for int8 factors, with exact int32 sums. Every
    /// engine gives the same bits.
    ///
    /// # Panics
    /// If the shapes or types do not fit together, or K is above [`crate::MAX_INT8_DEPTH`].
    fn matmul_int8(&self, tile: Tile<'_>, scales: Scales<'_>) {
        isas()[0].matmul_int8(tile, scales);
    }

    /// Measures, in a few milliseconds, how fast this core runs the engine's multiply instruction
    /// for inputs of type `elem` on registers alone. `None` if the engine cannot tell.
    fn peak_gflops(&self, _elem: Elem) -> Option<f64> {
        None
    }
}

/// The engines that this CPU runs, best first. Never empty.
pub fn engines() -> &'static [&'static dyn Engine] {
    static ENGINES: LazyLock<Vec<&dyn Engine>> = LazyLock::new(|| {
        let specialised: [Option<&dyn Engine>; _] = [
            #[cfg(target_arch = "x86_64")]
            matmul::Bf16Pairs::detect().map(|pairs| both_orders(pairs) as _),
        ];
        specialised.into_iter().flatten().chain(isas().iter().map(|&isa| isa as _)).collect()
    });
    &ENGINES
}

/// Whether the CPU's vendor has a faster matmul for a tile of that type and shape, as M, K and N.
pub fn vendor_is_faster(elem: Elem, (m, k, n): (usize, usize, usize)) -> bool {
    /// The types of a matrix unit that no engine here uses: AMX or Arm BF16.
    static UNITS: LazyLock<Vec<Elem>> = LazyLock::new(simd::matrix_unit_elems);
    // With few rows, reading the weight takes all the time. MKL needs many to repay its packing.
    let is_for_mkl = elem == Elem::F32 && simd::is_intel() && m.min(k).min(n) >= 256;
    is_for_mkl || (UNITS.contains(&elem) && m.min(n) > 4)
}

/// Copies `src` to `dst`, bit for bit.
///
/// # Panics
/// If their shapes or types differ.
pub fn copy(src: Mat<'_>, dst: MatMut<'_>) {
    isas()[0].copy(src, dst);
}

/// Computes `dst = (parts[0] + parts[1] + ...) / divisor + addend` in f32, in that order, and
/// rounds once, to nearest even. Every CPU gives the same bits.
///
/// Each matrix may be of any float type. `dst` may be the very same view as one of the inputs.
///
/// # Panics
/// If there are no parts, the shapes differ, or a type is not a float.
pub fn reduce(parts: &[Mat<'_>], divisor: f32, addend: Option<Mat<'_>>, dst: MatMut<'_>) {
    isas()[0].reduce(parts, divisor, addend, dst);
}

/// Everything that is compiled once per instruction set.
pub(crate) trait Isa: Engine {
    fn gate(&self, activation: Activation, gate: &mut [f32], up: &[f32]);
    fn weighted_sum(&self, src: Mat<'_>, ids: &[i32], factors: &[f32], dst: MatMut<'_>);
    fn copy(&self, src: Mat<'_>, dst: MatMut<'_>);
    fn reduce(&self, parts: &[Mat<'_>], divisor: f32, addend: Option<Mat<'_>>, dst: MatMut<'_>);
}

/// The instruction sets that this CPU runs, best first. Never empty.
pub(crate) fn isas() -> &'static [&'static dyn Isa] {
    fn isa(simd: impl Simd) -> &'static dyn Isa {
        both_orders(Generic(simd))
    }
    static ISAS: LazyLock<Vec<&dyn Isa>> = LazyLock::new(|| {
        let found = [
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(isa),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(isa),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect().map(isa),
            Some(isa(simd::Portable)),
        ];
        found.into_iter().flatten().collect()
    });
    &ISAS
}

/// The multiply instructions that an engine uses.
trait Multiplier: Copy + Send + Sync + 'static {
    type Simd: Simd;
    const NAME: &'static str;
    fn simd(self) -> Self::Simd;
    fn multiply(self, factors: Factors<'_>);
    fn peak_gflops(self, elem: Elem) -> f64;
}

/// An engine that adds in any order, or the sequential one that belongs to it.
struct Ordered<M: 'static> {
    multiplier: M,
    /// `None` if it is that one itself.
    sequential: Option<&'static Self>,
}

fn both_orders<M: Multiplier>(multiplier: M) -> &'static Ordered<M> {
    let sequential = Some(&*Box::leak(Box::new(Ordered { multiplier, sequential: None })));
    Box::leak(Box::new(Ordered { multiplier, sequential }))
}

impl<M: Multiplier> Ordered<M> {
    fn multiply(&self, tile: Tile<'_>, scales: Option<GroupScales<'_>>) {
        let order = if self.sequential.is_some() { Order::Any } else { Order::Sequential };
        self.multiplier.multiply(Factors { tile, scales, order });
    }
}

impl<M: Multiplier> Engine for Ordered<M> {
    fn name(&self) -> &'static str {
        M::NAME
    }

    fn matmul(&self, tile: Tile<'_>) {
        self.multiply(tile, None);
    }

    fn matmul_quantised(&self, tile: Tile<'_>, scales: GroupScales<'_>) {
        self.multiply(tile, Some(scales));
    }

    fn batch_invariant(&self) -> &dyn Engine {
        self.sequential.unwrap_or(self)
    }

    fn matmul_int8(&self, tile: Tile<'_>, scales: Scales<'_>) {
        int8::multiply(self.multiplier.simd(), tile, scales);
    }

    fn peak_gflops(&self, elem: Elem) -> Option<f64> {
        elem.is_float().then(|| self.multiplier.peak_gflops(elem))
    }
}

/// Widens every input to f32.
#[derive(Copy, Clone)]
struct Generic<S>(S);

impl<S: Simd> Multiplier for Generic<S> {
    type Simd = S;
    const NAME: &'static str = S::NAME;

    fn simd(self) -> S {
        self.0
    }

    fn multiply(self, factors: Factors<'_>) {
        match factors.tile.a.elem() {
            Elem::F16 => matmul::multiply(Widened::<S, f16>::new(self.0), factors),
            Elem::BF16 => matmul::multiply(Widened::<S, bf16>::new(self.0), factors),
            Elem::F32 => matmul::multiply(Widened::<S, f32>::new(self.0), factors),
            _ => panic!("matmul needs float inputs"),
        }
    }

    fn peak_gflops(self, _: Elem) -> f64 {
        matmul::peak_gflops(Widened::<S, f32>::new(self.0))
    }
}

impl<S: Simd> Isa for Ordered<Generic<S>> {
    fn gate(&self, activation: Activation, gate: &mut [f32], up: &[f32]) {
        self.multiplier.0.enter(
            #[inline(always)]
            || apply_gate(activation, gate, up),
        );
    }

    fn weighted_sum(&self, src: Mat<'_>, ids: &[i32], factors: &[f32], dst: MatMut<'_>) {
        weighted_sum_with(self.multiplier.0, src, ids, factors, dst);
    }

    fn copy(&self, src: Mat<'_>, dst: MatMut<'_>) {
        copy_with(self.multiplier.0, src, dst);
    }

    fn reduce(&self, parts: &[Mat<'_>], divisor: f32, addend: Option<Mat<'_>>, dst: MatMut<'_>) {
        reduce_with(self.multiplier.0, parts, divisor, addend, dst);
    }
}

#[cfg(target_arch = "x86_64")]
impl Multiplier for matmul::Bf16Pairs {
    type Simd = simd::Avx512;
    const NAME: &'static str = "avx512-bf16";

    fn simd(self) -> simd::Avx512 {
        matmul::Product::simd(self)
    }

    fn multiply(self, factors: Factors<'_>) {
        if factors.suit_pairs() {
            matmul::multiply(self, factors);
        } else {
            Generic(self.simd()).multiply(factors);
        }
    }

    fn peak_gflops(self, elem: Elem) -> f64 {
        match elem {
            Elem::BF16 => matmul::peak_gflops(self),
            _ => Generic(self.simd()).peak_gflops(elem),
        }
    }
}
