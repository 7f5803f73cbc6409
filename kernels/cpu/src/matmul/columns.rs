//! Few rows of `a` against a `b` that is read once, and unpacked in registers.
//!
//! Each lane follows one column of `b` and adds its products in the order of K, as outer products
//! do. A cache line of each column is transposed before it is unpacked, so that narrow types take
//! few shuffles.

use super::Factors;
use super::pack::pack_rows;
use super::product::{Product, Vector};
use super::quantised::{Quantised, dequantise, widen_scales};
use super::transpose::{LINE_BYTES, source_bytes, transpose_lines, transpose_words};
use crate::mat::{even_step, pieces};
use crate::scratch::{LINE_WORDS, Scratch, padded_words};
use crate::simd::{Simd, prefetch};
use crate::sums::Sums;
use crate::{Elem, Mat};

/// The vectors across a register tile, which hide the multiply's latency even for one row.
const PANELS: usize = 2;
const MAX_ROWS: usize = 48;
const BLOCK_COLS: usize = 4096;
const BLOCK_DEPTH: usize = 4096;
/// The words of `a` that stay in the level 2 cache.
const BLOCK_WORDS: usize = 64 << 10;

/// The rows of the tallest register tile.
pub(super) const fn tile_rows<S: Simd>() -> usize {
    if S::REGISTERS >= 32 { 12 } else { 4 }
}

/// Whether this kernel can take the tile, and has too few rows to repay packing `b`.
pub(super) fn suits<S: Simd>(factors: &Factors<'_>) -> bool {
    let is_few = factors.tile.a.rows().len() <= MAX_ROWS.min(3 * tile_rows::<S>());
    let is_along = factors.tile.b.rows().is_contiguous();
    is_few && factors.quantised().map_or(is_along, |b| b.is_in_runs_of(32 / b.bits()))
}

pub(super) fn multiply<P: Product>(product: P, factors: Factors<'_>, scratch: Scratch<'_>) {
    assert!(suits::<P::Simd>(&factors));
    let (simd, (m, k, n)) = (product.simd(), factors.tile.shape());
    let bits = match (factors.quantised(), P::ELEM) {
        (Some(b), _) => b.bits(),
        (None, Elem::BF16) if P::WORD_ELEMS == 1 => 16,
        _ => 32,
    };
    let line_words = LINE_WORDS * 32 / bits;
    let line_elems = line_words * P::WORD_ELEMS;
    let padded_rows = m.next_multiple_of(4);
    let a_line_words = padded_rows * padded_words(line_words);
    // A weight that is contiguous along N is read a few whole rows at a time.
    let depth_elems = match factors.tile.b.rows().is_contiguous() {
        true => {
            let lines = (BLOCK_WORDS / (padded_rows * line_words)).min(BLOCK_DEPTH / line_words);
            even_step(k, lines * line_elems, line_elems)
        }
        false => line_elems,
    };
    for block in pieces(0..n, BLOCK_COLS).map(|cols| factors.block(0..m, cols)) {
        let (tile, n) = (block.tile, block.tile.b.cols().len());
        let stride_words = padded_words(n.next_multiple_of(PANELS * P::LANES));
        let sums = &mut scratch.sums[..padded_rows * stride_words];
        sums.fill(0.0);
        if let Some(addend) = tile.addend {
            Sums::new(simd, sums, (m, n), stride_words).assign(addend);
        }
        for depth in pieces(0..k, depth_elems) {
            for (line, depth) in pieces(depth.clone(), line_elems).enumerate() {
                let place = &mut scratch.panels[line * a_line_words..];
                pack_line(product, tile.a.block(0..m, depth), line_words, padded_rows, place);
            }
            let quantised = block.quantised().map(|b| b.block(depth.clone(), 0..n));
            let block = Block {
                a: scratch.panels,
                rows: m,
                b: quantised.map_or_else(|| tile.b.block(depth, 0..n), |b| b.values),
                quantised,
                sums,
                stride_words,
                words: scratch.spare,
                scales: scratch.rows,
            };
            match bits {
                4 if const { P::WORD_ELEMS == 1 } => block.multiply::<_, 4>(product.words()),
                8 if const { P::WORD_ELEMS == 1 } => block.multiply::<_, 8>(product.words()),
                16 if const { P::WORD_ELEMS == 1 } => block.multiply::<_, 16>(product.words()),
                _ => block.multiply::<_, 32>(product.words()),
            }
        }
        crate::Tile { addend: None, ..tile }.finish(simd, sums, stride_words, scratch.spare);
    }
}

/// Packs the part of `a` that meets one line of `b`, with rows of zeros up to `padded_rows`.
fn pack_line<P: Product>(
    product: P,
    a: Mat<'_>,
    line_words: usize,
    padded_rows: usize,
    dst: &mut [f32],
) {
    let (rows, stride_words) = (a.rows().len(), padded_words(line_words));
    if a.cols().len() == line_words * P::WORD_ELEMS {
        pack_rows(product, a, dst);
    } else {
        // A short line is packed more tightly, so its rows are packed one by one.
        for i in 0..rows {
            pack_rows(product, a.block(i..i + 1, 0..a.cols().len()), &mut dst[i * stride_words..]);
        }
    }
    dst[rows * stride_words..padded_rows * stride_words].fill(0.0);
}

/// A block of the product whose `a` is packed.
struct Block<'a> {
    a: &'a [f32],
    rows: usize,
    b: Mat<'a>,
    quantised: Option<Quantised<'a>>,
    sums: &'a mut [f32],
    stride_words: usize,
    words: &'a mut [f32],
    scales: &'a mut [f32],
}

impl Block<'_> {
    /// Each word of `b` holds `32 / BITS` of the words that `product` multiplies.
    fn multiply<P: Product, const BITS: usize>(self, product: P) {
        let Self { a, rows, b, quantised, sums, stride_words, words, scales } = self;
        let (simd, (depth, n), elem) = (product.simd(), b.shape(), b.elem());
        let (strip_cols, word_elems) = (PANELS * P::LANES, source_bytes(elem) / elem.size_bytes());
        let a_stride_words = padded_words(LINE_WORDS * 32 / BITS);
        let a_line_words = rows.next_multiple_of(4) * a_stride_words;
        let col_bytes = b.cols().stride_elems().filter(|_| b.rows().is_contiguous());
        let col_bytes = col_bytes.map(|stride_elems| stride_elems * elem.size_bytes());
        let [first_words, group_words] = quantised.map_or([usize::MAX; 2], |b| {
            [b.first_group_rows(), b.scales.group_rows].map(|rows| rows.div_ceil(32 / BITS))
        });
        // SAFETY: `a` has a line for each of `b`'s and `sums` whole strips, both with rows in fours.
        // `words` and `scales` are filled before they are read.
        product.enter(
            #[inline(always)]
            move || unsafe {
                for cols in pieces(0..n, strip_cols) {
                    if let Some(b) = quantised {
                        widen_scales(simd, b.block(0..b.depth, cols.clone()), PANELS, scales);
                    }
                    let mut group = Group { scales: scales.as_ptr(), words_left: first_words };
                    for (index, part) in pieces(0..depth, LINE_WORDS * word_elems).enumerate() {
                        let is_whole =
                            part.len() * cols.len() == LINE_WORDS * word_elems * strip_cols;
                        if let Some(col_bytes) = col_bytes.filter(|_| is_whole) {
                            let start = b.at(part.start, cols.start);
                            transpose_lines(simd, elem, start, col_bytes, PANELS, words);
                        } else {
                            transpose_words(
                                simd,
                                b.block(part.clone(), cols.clone()),
                                PANELS,
                                words,
                            );
                        }
                        let (ahead, ahead_step_bytes) =
                            ahead(b, part.start, cols.start, strip_cols);
                        let mut line = Line {
                            a: a.as_ptr().add(index * a_line_words),
                            words: words.as_ptr(),
                            count: part.len().div_ceil(word_elems),
                            group,
                            group_words,
                            sums: sums.as_mut_ptr().add(cols.start),
                            stride_words,
                            ahead,
                            ahead_step_bytes,
                        };
                        let tall = tile_rows::<P::Simd>();
                        for rest in (0..rows).step_by(tall).map(|done| rows - done) {
                            group = match rest {
                                1 => line.add::<P, BITS, 1>(product),
                                2 => line.add::<P, BITS, 2>(product),
                                5..=8 if const { tile_rows::<P::Simd>() > 4 } => {
                                    line.add::<P, BITS, 8>(product)
                                }
                                9.. if const { tile_rows::<P::Simd>() > 4 } => {
                                    line.add::<P, BITS, 12>(product)
                                }
                                _ => line.add::<P, BITS, 4>(product),
                            };
                            line.a = line.a.wrapping_add(tall * a_stride_words);
                            line.sums = line.sums.wrapping_add(tall * stride_words);
                        }
                    }
                }
            },
        );
    }
}

/// The first of the `strip_cols` cache lines to ask for while `b` is multiplied from `(i, j)` on, and
/// the distance between them.
#[inline(always)]
fn ahead(b: Mat<'_>, i: usize, j: usize, strip_cols: usize) -> (*const u8, usize) {
    let bytes = |axis: crate::Axis<'_>| {
        axis.stride_elems().unwrap_or(0).wrapping_mul(b.elem().size_bytes())
    };
    let (row_bytes, col_bytes) = (bytes(b.rows()), bytes(b.cols()));
    if !b.rows().is_contiguous() {
        let row = j % LINE_BYTES;
        let start = b.at(i, j).wrapping_add(row.wrapping_mul(row_bytes));
        return (start.wrapping_add(2 * LINE_BYTES), row_bytes);
    }
    let next = b.at(0, j).wrapping_add(col_bytes.wrapping_mul(strip_cols));
    match b.cols().stride_elems() == Some(b.rows().len()) {
        true => {
            (next.wrapping_add(i * row_bytes * strip_cols), LINE_WORDS * source_bytes(b.elem()))
        }
        false => (next.wrapping_add(i * row_bytes), col_bytes),
    }
}

/// Where a strip has got to in its scales.
#[derive(Copy, Clone)]
struct Group {
    scales: *const f32,
    words_left: usize,
}

/// A transposed line of each column in a strip, and the rows of `a` that it meets.
#[derive(Copy, Clone)]
struct Line {
    a: *const f32,
    words: *const f32,
    count: usize,
    group: Group,
    group_words: usize,
    sums: *mut f32,
    stride_words: usize,
    ahead: *const u8,
    ahead_step_bytes: usize,
}

impl Line {
    /// Adds the products of `ROWS` rows to their sums, and returns the group that the next line is in.
    ///
    /// # Safety
    /// `a` and `sums` have that many rows, and the scales cover `count` words.
    #[inline(always)]
    unsafe fn add<P: Product, const BITS: usize, const ROWS: usize>(self, product: P) -> Group {
        let Self { a, words, count, mut group, mut ahead, .. } = self;
        let (simd, a_stride_words) = (product.simd(), padded_words(LINE_WORDS * 32 / BITS));
        let place =
            |r: usize, p: usize| self.sums.wrapping_add(r * self.stride_words + p * P::LANES);
        let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
        // SAFETY: the caller vouches for all of it.
        unsafe {
            for (r, row) in sums.iter_mut().enumerate() {
                for (p, sum) in row.iter_mut().enumerate() {
                    *sum = simd.read(place(r, p));
                }
            }
            let mut start = 0;
            while start < count {
                let end =
                    if BITS > 8 { count } else { start + group.words_left.min(count - start) };
                let mut scales = [[simd.splat(0.0); 2]; PANELS];
                for (index, v) in scales.as_flattened_mut().iter_mut().enumerate() {
                    *v = simd.read(group.scales.add(index * P::LANES));
                }
                for word in start..end {
                    for _ in 0..(PANELS * P::LANES).div_ceil(LINE_WORDS) {
                        prefetch(ahead);
                        ahead = ahead.wrapping_add(self.ahead_step_bytes);
                    }
                    for index in 0..32 / BITS {
                        let mut b = [simd.splat(0.0); PANELS];
                        for (p, v) in b.iter_mut().enumerate() {
                            let packed = simd.read(words.add((word * PANELS + p) * P::LANES));
                            *v = unpack::<P, BITS>(simd, packed, index, scales[p]);
                        }
                        for (r, row) in sums.iter_mut().enumerate() {
                            let a =
                                simd.splat(*a.add(r * a_stride_words + word * 32 / BITS + index));
                            for (sum, b) in row.iter_mut().zip(b) {
                                *sum = product.mul_add(b, a, *sum);
                            }
                        }
                    }
                }
                group.words_left -= end - start;
                if BITS <= 8 && group.words_left == 0 {
                    let scales = group.scales.add(PANELS * 2 * P::LANES);
                    group = Group { scales, words_left: self.group_words };
                }
                start = end;
            }
            for (r, row) in sums.into_iter().enumerate() {
                for (p, sum) in row.into_iter().enumerate() {
                    simd.write(place(r, p), sum);
                }
            }
        }
        group
    }
}

/// Element `index` of each lane's word.
#[inline(always)]
fn unpack<P: Product, const BITS: usize>(
    simd: P::Simd,
    words: Vector<P>,
    index: usize,
    scales: [Vector<P>; 2],
) -> Vector<P> {
    match (BITS, index) {
        (32, _) => words,
        (16, 0) => simd.shift_left(words, 16),
        (16, _) => simd.and(words, simd.splat(f32::from_bits(0xFFFF_0000))),
        _ => dequantise::<P::Simd, BITS>(simd, words, index, scales),
    }
}
