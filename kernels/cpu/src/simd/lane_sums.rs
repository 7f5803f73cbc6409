//! Sums over the lanes of vectors, in which dot products end.

use super::{QUAD_LANES, Simd};

/// What a 32-bit lane holds.
pub(crate) trait Summand: Copy + Default {
    /// [`Simd::add_pairs`] for this type.
    fn add_pairs<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;
    fn from_word(word: f32) -> Self;
}

impl Summand for f32 {
    #[inline(always)]
    fn add_pairs<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        simd.add_pairs(a, b)
    }

    #[inline(always)]
    fn from_word(word: f32) -> Self {
        word
    }
}

impl Summand for i32 {
    #[inline(always)]
    fn add_pairs<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        let [even, odd] = simd.unzip(a, b);
        simd.add_ints(even, odd)
    }

    #[inline(always)]
    fn from_word(word: f32) -> Self {
        word.to_bits() as i32
    }
}

/// The sum of each vector.
#[inline(always)]
pub(crate) fn sum_lanes<T: Summand, S: Simd, const COUNT: usize>(
    simd: S,
    vectors: [S::Vector; COUNT],
) -> [T; COUNT] {
    let mut sums = [T::default(); COUNT];
    for (sums, vectors) in sums.chunks_mut(QUAD_LANES).zip(vectors.chunks(QUAD_LANES)) {
        let mut quads = sum_quads::<T, S>(simd, vectors);
        for _ in 0..(S::LANES / QUAD_LANES).ilog2() {
            quads = T::add_pairs(simd, quads, quads);
        }
        // SAFETY: a vector starts with a quad of words.
        let words: [f32; QUAD_LANES] = unsafe { std::mem::transmute_copy(&quads) };
        for (sum, word) in sums.iter_mut().zip(words) {
            *sum = T::from_word(word);
        }
    }
    sums
}

/// The sum of each quad in up to four vectors, in order.
#[inline(always)]
pub(crate) fn sum_quads<T: Summand, S: Simd>(simd: S, vectors: &[S::Vector]) -> S::Vector {
    let mut all = [simd.splat(0.0); QUAD_LANES];
    all[..vectors.len()].copy_from_slice(vectors);
    let [first, second] = [T::add_pairs(simd, all[0], all[1]), T::add_pairs(simd, all[2], all[3])];
    T::add_pairs(simd, first, second)
}
