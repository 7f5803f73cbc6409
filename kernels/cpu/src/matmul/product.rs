//! How inputs become 32-bit words, and how words are multiplied.
//!
//! A word is what one lane of the multiply instruction takes: one f32, or two bf16 that are
//! neighbours along K. Packing and the kernels know only words.

use std::hint::black_box;
use std::marker::PhantomData;
use std::time::Instant;

use crate::simd::{QUAD_LANES, Simd, is_intel};
use crate::{Elem, Scalar};

pub(crate) type Vector<P> = <<P as Product>::Simd as Simd>::Vector;

/// A multiply instruction together with the input type that feeds it.
pub(crate) trait Product: Copy {
    type Simd: Simd;
    /// The same instruction on packed words, whatever they were made from.
    type Words: Product<Simd = Self::Simd>;
    /// The inputs' type.
    const ELEM: Elem;
    /// The elements along K in one word.
    const WORD_ELEMS: usize;

    const LANES: usize = Self::Simd::LANES;
    const ELEM_BYTES: usize = Self::ELEM.size_bytes();
    /// The elements along K in one vector of words.
    const VECTOR_ELEMS: usize = Self::LANES * Self::WORD_ELEMS;

    /// The vectors on one side of a register tile whose other side is six.
    const TILE_VECTORS: usize = Self::Simd::REGISTERS / 8;

    /// Whether to take the sizes that suit Intel's cores, which fetch slowly from beyond their
    /// level 2 cache. They were measured with words of f32 only.
    #[inline(always)]
    fn fetches_slowly() -> bool {
        Self::WORD_ELEMS == 1 && is_intel()
    }

    fn simd(self) -> Self::Simd;
    fn words(self) -> Self::Words;

    /// Like [`Simd::enter`], with the multiply instruction enabled too.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    /// Adds the products of the words in `a` and `b` to `sums`, lane by lane.
    fn mul_add(self, a: Vector<Self>, b: Vector<Self>, sums: Vector<Self>) -> Vector<Self>;

    /// Rounds the first `count` lanes of `sums` to `elem`, which is f32 or an input type of the
    /// instruction, and writes them.
    ///
    /// # Safety
    /// `count <= LANES`, and that many elements at `dst` are writable.
    #[inline(always)]
    unsafe fn store(self, elem: Elem, dst: *mut u8, count: usize, sums: Vector<Self>) {
        // SAFETY: the caller vouches for the elements.
        unsafe { self.simd().store(elem, dst, count, self.simd().unify_nans(sums)) }
    }

    /// Makes words of `count` elements that are consecutive along K, padded with zeros.
    ///
    /// # Safety
    /// `count <= VECTOR_ELEMS`, and that many elements at `src` are readable.
    unsafe fn load_along(self, src: *const u8, count: usize) -> Vector<Self>;

    /// Makes [`QUAD_LANES`] words of elements that are consecutive along K, and repeats them.
    ///
    /// # Safety
    /// That many words' elements at `src` are readable.
    unsafe fn load_quad(self, src: *const u8) -> Vector<Self>;

    /// Makes one word for each of `count` consecutive elements across K, padded with zeros.
    /// The words take `depth` such runs, `stride_bytes` apart.
    ///
    /// # Safety
    /// `count <= LANES`, `depth` is from 1 to `WORD_ELEMS`, and the runs are readable.
    unsafe fn load_across(
        self,
        src: *const u8,
        stride_bytes: usize,
        depth: usize,
        count: usize,
    ) -> Vector<Self>;
}

/// Inputs of type `T`, multiplied as f32.
#[derive(Copy, Clone)]
pub(crate) struct Widened<S, T>(S, PhantomData<T>);

impl<S, T> Widened<S, T> {
    pub(crate) fn new(simd: S) -> Self {
        Self(simd, PhantomData)
    }
}

impl<S: Simd, T: Scalar> Product for Widened<S, T> {
    type Simd = S;
    type Words = Widened<S, f32>;
    const ELEM: Elem = T::ELEM;
    const WORD_ELEMS: usize = 1;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn words(self) -> Self::Words {
        Widened::new(self.0)
    }

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.enter(body)
    }

    #[inline(always)]
    fn mul_add(self, a: S::Vector, b: S::Vector, sums: S::Vector) -> S::Vector {
        self.0.mul_add(a, b, sums)
    }

    #[inline(always)]
    unsafe fn load_along(self, src: *const u8, count: usize) -> S::Vector {
        // SAFETY: the caller vouches for the elements.
        unsafe { self.0.load(T::ELEM, src, count) }
    }

    #[inline(always)]
    unsafe fn load_quad(self, src: *const u8) -> S::Vector {
        // SAFETY: the caller vouches for the elements.
        let quads = unsafe { self.0.load_repeated(src, QUAD_LANES * Self::ELEM_BYTES) };
        match T::ELEM {
            Elem::BF16 => self.0.widen_bf16_quad(quads),
            elem => self.0.widen(elem, quads),
        }
    }

    #[inline(always)]
    unsafe fn load_across(self, src: *const u8, _: usize, _: usize, count: usize) -> S::Vector {
        // SAFETY: the caller vouches for the one run.
        unsafe { self.0.load(T::ELEM, src, count) }
    }
}

/// The best rate of `product`'s instruction over a few short bursts.
pub(crate) fn peak_gflops<P: Product>(product: P) -> f64 {
    const STEPS: usize = 100_000;
    /// Enough independent sums to hide the instruction's latency, few enough for the registers.
    fn burst<P: Product, const CHAINS: usize>(product: P) -> f64 {
        let start = Instant::now();
        product.enter(
            #[inline(always)]
            || {
                let factor = black_box(product.simd().splat(0.5));
                let mut sums = black_box([factor; CHAINS]);
                for _ in 0..STEPS {
                    for sum in &mut sums {
                        *sum = product.mul_add(factor, factor, *sum);
                    }
                }
                black_box(sums);
            },
        );
        (2 * STEPS * CHAINS * P::VECTOR_ELEMS) as f64 / start.elapsed().as_secs_f64() / 1e9
    }
    let burst = if P::Simd::REGISTERS >= 32 { burst::<P, 24> } else { burst::<P, 12> };
    (0..8).map(|_| burst(product)).fold(0.0, f64::max)
}
