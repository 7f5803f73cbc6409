//! The arithmetic of `quantised_dot.rs` for a few rows of bf16 against int4, in pairs.
//!
//! One shuffle turns 32 integers into bf16. As in `integer_pairs.rs`, the sums are scaled and not
//! the weights, here once for each cache line of a column.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::pack::pack_rows;
use super::product::Product;
use super::quantised_dot::{self, Columns, DotKernel, TILE_COLS, TileSums};
use super::transpose::LINE_BYTES;
use super::{Bf16Pairs, Factors, Order};
use crate::scratch::Scratch;
use crate::simd::{Avx512, Simd};
use crate::{Elem, Mat};

const LANES: usize = Bf16Pairs::LANES;
const LINE_ELEMS: usize = 2 * LINE_BYTES;
/// What a line meets of a row of `a`: a vector for each integer of a 16-bit lane, and their sum.
const PACKED_WORDS: usize = 5 * LANES;
const MAX_ROWS: usize = 16;

/// What the low five bits of a lane stand for. The fifth belongs to the next integer.
const INTEGERS: [bf16; 32] = {
    let (mut values, mut i) = ([bf16::ZERO; 32], 0);
    while i < 32 {
        values[i] = bf16::from_f32_const((i % 16) as f32 - 8.0);
        i += 1;
    }
    values
};

#[derive(Copy, Clone)]
struct Int4Pairs(Bf16Pairs);

pub(super) fn suits(factors: &Factors<'_>) -> bool {
    let a = factors.tile.a;
    let is_few = a.elem() == Elem::BF16 && a.rows().len() <= MAX_ROWS;
    is_few && factors.order == Order::Any && quantised_dot::fits::<Int4Pairs>(factors)
}

pub(super) fn multiply(factors: Factors<'_>, scratch: Scratch<'_>) {
    assert!(suits(&factors));
    let product = Bf16Pairs::detect().expect("only its engine multiplies pairs");
    quantised_dot::multiply(Int4Pairs(product), factors, scratch);
}

impl DotKernel for Int4Pairs {
    type Simd = Avx512;
    const BITS: usize = 4;
    const STEP_ELEMS: usize = LINE_ELEMS;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0.simd()
    }

    #[inline(always)]
    fn enter(self, body: impl FnOnce()) {
        self.0.enter(body);
    }

    fn pack(self, a: Mat<'_>, spare: &mut [f32], dst: &mut [f32]) -> usize {
        let (Self(product), simd, lines) = (self, self.simd(), a.cols().len() / LINE_ELEMS);
        let rows = pack_rows(product, a, spare);
        let dst = &mut dst[..a.rows().len() * lines * PACKED_WORDS];
        product.enter(
            #[inline(always)]
            || {
                let ones = simd.splat(f32::from_bits(0x3F80_3F80));
                for (index, place) in dst.chunks_exact_mut(PACKED_WORDS).enumerate() {
                    let src = rows.at(index / lines, index % lines * LINE_ELEMS / 2);
                    // SAFETY: the row has a whole line from there on.
                    let line = unsafe { src.cast::<[u16; LINE_ELEMS]>().read() };
                    let (vectors, mut sum) = (place.as_chunks_mut::<LANES>().0, simd.splat(0.0));
                    for (first, vector) in vectors[..4].iter_mut().enumerate() {
                        let halves: [u16; 2 * LANES] = std::array::from_fn(|i| line[4 * i + first]);
                        // SAFETY: all three types are 64 plain bytes.
                        unsafe {
                            *vector = transmute::<[u16; 2 * LANES], [f32; LANES]>(halves);
                            sum = product.mul_add(simd.read(vector.as_ptr()), ones, sum);
                        }
                    }
                    // SAFETY: it is one vector long.
                    unsafe { simd.write(vectors[4].as_mut_ptr(), sum) };
                }
            },
        );
        lines * PACKED_WORDS
    }

    #[inline(always)]
    unsafe fn dots<const ROWS: usize>(
        self,
        a: &[f32],
        row_words: usize,
        cols: &Columns<'_>,
    ) -> TileSums<Avx512, ROWS> {
        let (Self(product), simd) = (self, self.simd());
        let values = cols.values;
        let mut totals = [[simd.splat(0.0); TILE_COLS]; ROWS];
        // SAFETY: `product` proves the features, and the caller vouches for all that is read.
        cols.for_each_group(
            simd,
            #[inline(always)]
            |lines, scales| unsafe {
                let table = transmute::<[bf16; 32], __m512i>(INTEGERS);
                for line in lines {
                    values.prefetch(line * LINE_BYTES);
                    for (c, [scale, zero]) in scales.into_iter().enumerate() {
                        let src = values.starts[c].add(line * LINE_BYTES);
                        let packed = _mm512_loadu_si512(src.cast());
                        let mut integers = [simd.splat(0.0); 4];
                        for (index, v) in integers.iter_mut().enumerate() {
                            let shifted =
                                _mm512_srlv_epi32(packed, _mm512_set1_epi32(4 * index as i32));
                            *v = _mm512_castsi512_ps(_mm512_permutexvar_epi16(shifted, table));
                        }
                        for (r, row) in totals.iter_mut().enumerate() {
                            let a = a.as_ptr().add(r * row_words + line * PACKED_WORDS);
                            let mut sum = simd.splat(0.0);
                            for (index, v) in integers.into_iter().enumerate() {
                                sum = product.mul_add(v, simd.read(a.add(index * LANES)), sum);
                            }
                            row[c] = simd.mul_add(simd.read(a.add(4 * LANES)), zero, row[c]);
                            row[c] = simd.mul_add(sum, scale, row[c]);
                        }
                    }
                }
            },
        );
        totals
    }
}
