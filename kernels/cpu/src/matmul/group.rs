//! The register tiles of the general kernel.

use std::ops::Range;

use super::integer_pairs::Groups;
use super::pack::Panels;
use super::product::{Product, Vector};
use crate::prefetch::Ahead;
use crate::scratch::WORD_BYTES;
use crate::simd::{Simd, prefetch};
use crate::{Elem, Mat, MatMut};

/// The rows of a register tile.
pub(super) const TILE_ROWS: usize = 6;
/// A tile of one panel needs more rows to hide the multiply's latency.
const TALL_TILE_ROWS: usize = 2 * TILE_ROWS;
/// The words along K between two pauses to prefetch.
pub(super) const STEP_WORDS: usize = 32;
/// The words in one turn of the inner loop, whose counting takes slots from the multiplies.
const UNROLL_WORDS: usize = 4;

/// How often [`RowGroup::multiply`] pauses to prefetch.
pub(super) fn prefetch_steps<P: Product>(rows: usize, b: Panels<'_>) -> usize {
    let strips = rows.div_ceil(if b.count == 1 { TALL_TILE_ROWS } else { TILE_ROWS });
    strips * b.count.div_ceil(P::TILE_VECTORS) * b.depth_words.div_ceil(STEP_WORDS)
}

/// The product of a few dozen rows of words with a block of panels.
pub(super) struct RowGroup<'a, P> {
    pub product: P,
    pub a: Mat<'a>,
    pub b: Panels<'a>,
    /// If the panels hold a quantised weight's integers.
    pub groups: Option<Groups<'a>>,
    pub sums: &'a mut [f32],
    pub stride_words: usize,
    /// Whether to overwrite the sums rather than add to them.
    pub first: bool,
    /// Whether each product is added to them in turn, rather than the products' own sum.
    pub is_sequential: bool,
    /// Where finished sums go instead: contiguous rows of f32 or the inputs' type, one for each row of `a`.
    pub direct: Option<MatMut<'a>>,
    pub ahead: Ahead<'a>,
}

impl<P: Product> RowGroup<'_, P> {
    pub(super) fn multiply(self) {
        match self.groups {
            Some(_) if const { P::WORD_ELEMS == 2 } => self.strips::<true>(),
            _ => self.strips::<false>(),
        }
    }

    fn strips<const SCALED: bool>(mut self) {
        let (rows, count) = (self.a.rows().len(), self.b.count);
        if count == 1 {
            (0..rows)
                .step_by(TALL_TILE_ROWS)
                .for_each(|i| self.strip::<TALL_TILE_ROWS, 1, SCALED>(i, 0..1));
            return;
        }
        // Narrow tiles cannot keep the multiply units busy, so widths differ by one at most.
        let tiles = count.div_ceil(P::TILE_VECTORS);
        let (narrow, wide_panels) = (count / tiles, count % tiles * (count / tiles + 1));
        for i in (0..rows).step_by(TILE_ROWS) {
            for (width, panels) in [(narrow + 1, 0..wide_panels), (narrow, wide_panels..count)] {
                match width {
                    _ if panels.is_empty() => {}
                    1 => self.strip::<TILE_ROWS, 1, SCALED>(i, panels),
                    2 => self.strip::<TILE_ROWS, 2, SCALED>(i, panels),
                    3 if const { P::TILE_VECTORS >= 3 } => {
                        self.strip::<TILE_ROWS, 3, SCALED>(i, panels)
                    }
                    4 if const { P::TILE_VECTORS >= 4 } => {
                        self.strip::<TILE_ROWS, 4, SCALED>(i, panels)
                    }
                    _ => unreachable!(),
                }
            }
        }
    }

    /// A row of register tiles. Rows past the end of `a` repeat its last row, and their sums go unused.
    fn strip<const ROWS: usize, const WIDTH: usize, const SCALED: bool>(
        &mut self,
        i: usize,
        panels: Range<usize>,
    ) {
        self.product.enter(
            #[inline(always)]
            move || {
                let Self { product, a, b, stride_words, first, direct, mut ahead, .. } = *self;
                let simd = product.simd();
                let a_rows: [*const f32; ROWS] =
                    std::array::from_fn(|r| a.at((i + r).min(a.rows().len() - 1), 0).cast());
                let strip_bytes =
                    a.rows().stride_elems().unwrap_or(0).wrapping_mul(ROWS * a.elem().size_bytes());
                for panel in panels.step_by(WIDTH) {
                    let b = Panels {
                        words: &b.words[panel * b.stride_words..][..WIDTH * b.stride_words],
                        ..b
                    };
                    let out = &mut self.sums[i * stride_words + panel * P::LANES..];
                    let out = out[..(ROWS - 1) * stride_words + WIDTH * P::LANES].as_mut_ptr();
                    // The strip's tiles share out the rows of the next.
                    let next_row = a_rows[panel / WIDTH % ROWS].wrapping_byte_add(strip_bytes);
                    let near = Near { sums: out, stride_words, next_row };
                    // SAFETY: `out` was sliced to cover the tile.
                    let place =
                        |r: usize, p: usize| unsafe { out.add(r * stride_words + p * P::LANES) };
                    let mut sums = [[simd.splat(0.0); WIDTH]; ROWS];
                    if !first && self.is_sequential {
                        for (r, row) in sums.iter_mut().enumerate() {
                            for (p, sum) in row.iter_mut().enumerate() {
                                // SAFETY: each place has room for a vector.
                                *sum = unsafe { simd.read(place(r, p)) };
                            }
                        }
                    }
                    // SAFETY: `a` is as deep as `b`, which was sliced to `WIDTH` panels, and the
                    // groups are `b`'s.
                    unsafe {
                        if let Some(groups) = self.groups.filter(|_| SCALED) {
                            for (index, words) in groups.words().enumerate() {
                                let zeros = [[simd.splat(0.0); WIDTH]; ROWS];
                                let own = register_tile(
                                    product, a_rows, b, words, near, &mut ahead, zeros,
                                );
                                groups.add::<P, ROWS, WIDTH>(simd, b, [index, i], own, &mut sums);
                            }
                        } else {
                            sums = register_tile(
                                product,
                                a_rows,
                                b,
                                0..b.depth_words,
                                near,
                                &mut ahead,
                                sums,
                            );
                        }
                    }
                    if !first && !self.is_sequential {
                        for (r, row) in sums.iter_mut().enumerate() {
                            for (p, sum) in row.iter_mut().enumerate() {
                                // SAFETY: each place has room for a vector.
                                *sum = simd.add(unsafe { simd.read(place(r, p)) }, *sum);
                            }
                        }
                    }
                    if let Some(c) = direct {
                        // SAFETY: `direct` has the type and the rows, and a column for each panel.
                        unsafe {
                            store_tile(
                                product,
                                { sums }.as_flattened(),
                                WIDTH,
                                &c,
                                (i, panel * P::LANES),
                            )
                        };
                        continue;
                    }
                    for (r, row) in sums.into_iter().enumerate() {
                        for (p, sum) in row.into_iter().enumerate() {
                            // SAFETY: each place has room for a vector.
                            unsafe { simd.write(place(r, p), sum) };
                        }
                    }
                }
                self.ahead = ahead;
            },
        );
    }
}

/// What a register tile asks for as it goes. A line at a time, that stalls no core.
#[derive(Copy, Clone)]
struct Near {
    /// The tile's earlier sums, which it adds at its end.
    sums: *const f32,
    stride_words: usize,
    /// A row of `a` in the next strip.
    next_row: *const f32,
}

impl Near {
    /// Each step, from word `start` on, covers one row of the sums.
    #[inline(always)]
    fn fetch<P: Product, const WIDTH: usize>(self, start: usize, word: usize) {
        // Pairs of bf16 were tuned without it.
        if P::WORD_ELEMS == 1 {
            let row = self.sums.wrapping_add(start / STEP_WORDS * self.stride_words).cast::<u8>();
            prefetch(
                row.wrapping_add((word - start) * (WIDTH * P::LANES * WORD_BYTES / STEP_WORDS)),
            );
            prefetch(self.next_row.wrapping_add(word).cast());
        }
    }
}

/// # Safety
/// `b` has `WIDTH` panels. They and each of `a_rows` have those words.
#[inline(always)]
unsafe fn register_tile<P: Product, const ROWS: usize, const WIDTH: usize>(
    product: P,
    a_rows: [*const f32; ROWS],
    b: Panels<'_>,
    words: Range<usize>,
    near: Near,
    ahead: &mut Ahead<'_>,
    mut sums: [[Vector<P>; WIDTH]; ROWS],
) -> [[Vector<P>; WIDTH]; ROWS] {
    let whole_end = words.end - words.len() % STEP_WORDS;
    // SAFETY: the caller vouches for the words.
    unsafe {
        for start in (words.start..whole_end).step_by(STEP_WORDS) {
            ahead.step();
            for word in (0..STEP_WORDS / UNROLL_WORDS).map(|turn| start + turn * UNROLL_WORDS) {
                near.fetch::<P, WIDTH>(start, word);
                for next in 0..UNROLL_WORDS {
                    add_word(product, a_rows, b, word + next, &mut sums);
                }
            }
        }
        if whole_end < words.end {
            ahead.step();
            for word in whole_end..words.end {
                add_word(product, a_rows, b, word, &mut sums);
            }
        }
    }
    sums
}

/// # Safety
/// `b` has `WIDTH` panels. They and each of `a_rows` have that word.
#[inline(always)]
unsafe fn add_word<P: Product, const ROWS: usize, const WIDTH: usize>(
    product: P,
    a_rows: [*const f32; ROWS],
    b: Panels<'_>,
    word: usize,
    sums: &mut [[Vector<P>; WIDTH]; ROWS],
) {
    let simd = product.simd();
    let mut b_words = [simd.splat(0.0); WIDTH];
    for (p, v) in b_words.iter_mut().enumerate() {
        // SAFETY: each panel has a vector for every word.
        *v = unsafe { simd.read(b.words.as_ptr().add(p * b.stride_words + word * P::LANES)) };
    }
    for (row, a_row) in sums.iter_mut().zip(a_rows) {
        // SAFETY: the caller vouches for the word.
        let a_word = simd.splat(unsafe { a_row.add(word).read_unaligned() });
        for (sum, b_word) in row.iter_mut().zip(b_words) {
            *sum = product.mul_add(b_word, a_word, *sum);
        }
    }
}

/// Rounds a tile of sums, `width` vectors to a row, into `c` at row `i` and column `j`, as far as `c`
/// reaches.
///
/// # Safety
/// `c` holds f32 or an input type of `product` in contiguous rows, and each of the tile's vectors starts
/// within them.
unsafe fn store_tile<P: Product>(
    product: P,
    sums: &[Vector<P>],
    width: usize,
    c: &MatMut<'_>,
    (i, j): (usize, usize),
) {
    let ((m, n), elem) = (c.shape(), c.elem());
    // SAFETY: each row exists, and has that many columns from there on.
    product.enter(
        #[inline(always)]
        move || unsafe {
            for (r, row) in (i..m).zip(sums.chunks(width)) {
                let start = c.at(r, j);
                for (col, &sum) in (0..).step_by(P::LANES).zip(row) {
                    match (elem, n - j - col) {
                        (Elem::F32, lanes) if lanes >= P::LANES => {
                            product.store(Elem::F32, start.add(4 * col), P::LANES, sum)
                        }
                        (Elem::BF16, lanes) if lanes >= P::LANES => {
                            product.store(Elem::BF16, start.add(2 * col), P::LANES, sum)
                        }
                        (Elem::F16, lanes) if lanes >= P::LANES => {
                            product.store(Elem::F16, start.add(2 * col), P::LANES, sum)
                        }
                        (_, lanes) => {
                            product.store(elem, start.add(elem.size_bytes() * col), lanes, sum)
                        }
                    }
                }
            }
        },
    );
}
