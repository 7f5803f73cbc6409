//! Products of int8 matrices: exact int32 sums, scaled in the epilogue.
//!
//! A block of `b` is packed once and stays in the level 2 cache, and the rows of `a` stream past
//! it in place. Blocks are so deep that most sums never leave the registers unfinished.

mod dots;
mod kernel;
#[cfg(target_arch = "x86_64")]
mod vnni;

use std::ops::Range;

use dots::{Dots, WidenedBytes};
use kernel::{Int8Rows, Kernel, copy_rows};

use crate::mat::pieces;
use crate::scratch::{PANELS_WORDS, SUMS_WORDS, Scratch, WORD_BYTES, padded_words, with_scratch};
use crate::simd::{Simd, l2_bytes};
use crate::sums::Sums;
use crate::{Elem, Mat, Tile};

/// The largest K for which no sum can overflow.
pub const MAX_INT8_DEPTH: usize = i32::MAX as usize / (128 * 128);

/// The most elements along K, and the most columns, in a block.
const BLOCK_DEPTH: usize = 4096;
const BLOCK_COLS: usize = 1024;
/// Columns come in multiples of this, and rows are finished in groups of this many.
const TILE_COLS: usize = 64;
const GROUP_ROWS: usize = 48;

/// What the sums of an int8 product are multiplied by. Both hold f32, and `None` means 1.
#[derive(Copy, Clone, Debug, Default)]
pub struct Scales<'a> {
    /// M by 1.
    pub rows: Option<Mat<'a>>,
    /// 1 by N.
    pub cols: Option<Mat<'a>>,
}

pub(crate) fn multiply<S: Simd>(simd: S, tile: Tile<'_>, scales: Scales<'_>) {
    let ((m, k), n) = (tile.a.shape(), tile.b.cols().len());
    assert_eq!((tile.a.elem(), tile.b.elem()), (Elem::I8, Elem::I8), "a and b need to be int8");
    assert!(tile.b.rows().len() == k && k <= MAX_INT8_DEPTH, "a and b need one K that fits int32");
    for mat in tile.addend.iter().chain([&tile.c.as_mat()]) {
        assert!(mat.elem().is_float() && mat.shape() == (m, n), "c and the addend must fit a @ b");
    }
    for (scales, shape) in [(scales.rows, (m, 1)), (scales.cols, (1, n))] {
        let fits = |scales: Mat<'_>| (scales.elem(), scales.shape()) == (Elem::F32, shape);
        assert!(scales.is_none_or(fits), "there must be one f32 scale for each row or column");
    }
    if m == 0 || n == 0 {
        return;
    }
    let job = Job { tile, scales: [scales.rows, scales.cols.map(Mat::transposed)], flipped: false };
    let job = if job.flip().cost() < job.cost() { job.flip() } else { job };
    with_scratch(|scratch| {
        #[cfg(target_arch = "x86_64")]
        if const { S::LANES == vnni::LANES }
            && let Some(vnni) = vnni::Vnni::detect()
        {
            // Its own kernel's vectors run across the columns, and few would leave them empty.
            let cols = job.tile.b.cols().len();
            return match cols < vnni::LANES && k >= cols * vnni::REPAYING_DEPTH {
                true => job.run(simd, Dots(vnni), scratch),
                false => job.run(simd, vnni, scratch),
            };
        }
        job.run(simd, Dots(WidenedBytes(simd)), scratch);
    });
}

#[derive(Copy, Clone)]
struct Job<'a> {
    tile: Tile<'a>,
    /// For the rows and for the columns, each as a column.
    scales: [Option<Mat<'a>>; 2],
    /// Whether this is the transpose of the caller's product.
    flipped: bool,
}

impl Job<'_> {
    fn flip(self) -> Self {
        let [rows, cols] = self.scales;
        Self { tile: self.tile.transposed(), scales: [cols, rows], flipped: !self.flipped }
    }

    /// Roughly the time besides the useful multiplies, in 64ths of a multiply instruction.
    fn cost(&self) -> usize {
        let Tile { a, b, c, .. } = self.tile;
        let ((m, k), n) = (a.shape(), b.cols().len());
        let packing = 16 * k * n;
        let padding = m * k * (n.next_multiple_of(16) - n);
        let gathering = if a.cols().is_contiguous() { 0 } else { 256 * m * k * n.div_ceil(128) };
        let transposing = if c.as_mat().is_column_major() { 64 * m * n } else { 0 };
        packing + padding + gathering + transposing
    }

    fn run(self, simd: impl Simd, kernel: impl Kernel, mut scratch: Scratch<'_>) {
        let ((m, k), n) = (self.tile.a.shape(), self.tile.b.cols().len());
        let col_words = padded_words(k.min(BLOCK_DEPTH).div_ceil(WORD_BYTES));
        // A little over half of the cache holds the packed block.
        let room_words = (l2_bytes() * 9 / 16 / WORD_BYTES).min(PANELS_WORDS);
        let block_cols =
            (room_words / col_words / TILE_COLS * TILE_COLS).clamp(TILE_COLS, BLOCK_COLS);
        // Sums outlive their group only if K takes several blocks.
        let block_rows = match k {
            ..=BLOCK_DEPTH => m,
            _ => SUMS_WORDS / padded_words(block_cols) / GROUP_ROWS * GROUP_ROWS,
        };
        for cols in pieces(0..n, block_cols) {
            for rows in pieces(0..m, block_rows) {
                self.run_block(simd, kernel, rows, cols.clone(), &mut scratch);
            }
        }
    }

    fn run_block(
        self,
        simd: impl Simd,
        kernel: impl Kernel,
        block_rows: Range<usize>,
        cols: Range<usize>,
        scratch: &mut Scratch<'_>,
    ) {
        let (Tile { a, b, addend, c }, k) = (self.tile, self.tile.a.cols().len());
        let (n, stride_words) = (cols.len(), padded_words(cols.len()));
        let col_scales: Vec<_> = cols.clone().map(|col| scale(self.scales[1], col)).collect();
        for start in (0..k.max(1)).step_by(BLOCK_DEPTH) {
            let depth = start..k.min(start + BLOCK_DEPTH);
            kernel.pack(b.block(depth.clone(), cols.clone()).transposed(), scratch.panels);
            for rows in pieces(block_rows.clone(), GROUP_ROWS) {
                let kept_rows = if k > BLOCK_DEPTH { rows.start - block_rows.start } else { 0 };
                let sums = &mut scratch.sums[kept_rows * stride_words..];
                kernel.add_products(Int8Rows {
                    a: as_words(simd, a.block(rows.clone(), depth.clone()), scratch.rows),
                    next_a: a.block(rows.end..block_rows.end, depth.clone()),
                    packed: scratch.panels,
                    cols: n,
                    sums,
                    stride_words,
                    first: start == 0,
                });
                if depth.end == k {
                    self.rescale(simd, sums, stride_words, rows.clone(), &col_scales);
                    Sums::new(simd, sums, (rows.len(), n), stride_words).finish(
                        addend.map(|addend| addend.block(rows.clone(), cols.clone())),
                        c.block(rows, cols.clone()),
                        scratch.spare,
                    );
                }
            }
        }
    }

    /// Turns int32 sums into f32. The caller's row scale goes on first, whichever way we took.
    fn rescale(
        &self,
        simd: impl Simd,
        sums: &mut [f32],
        stride_words: usize,
        rows: Range<usize>,
        col_scales: &[f32],
    ) {
        simd.enter(
            #[inline(always)]
            || {
                for (row, sums) in rows.zip(sums.chunks_mut(stride_words)) {
                    let row_scale = scale(self.scales[0], row);
                    let pairs = sums.iter_mut().zip(col_scales);
                    let value = |sum: &f32| sum.to_bits() as i32 as f32;
                    match self.flipped {
                        false => pairs.for_each(|(sum, col)| *sum = value(sum) * row_scale * col),
                        true => pairs.for_each(|(sum, col)| *sum = value(sum) * col * row_scale),
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn scale(column: Option<Mat<'_>>, index: usize) -> f32 {
    column.map_or(1.0, |column| {
        assert!(index < column.rows().len());
        // SAFETY: the element exists, and `multiply` checked that it is an f32.
        unsafe { column.at(index, 0).cast::<f32>().read_unaligned() }
    })
}

/// `src` if its rows are whole words, or else a copy in `spare`.
fn as_words<'a>(simd: impl Simd, src: Mat<'a>, spare: &'a mut [f32]) -> Mat<'a> {
    let in_place = src.cols().is_contiguous() && src.cols().len().is_multiple_of(WORD_BYTES);
    if in_place { src } else { copy_rows(simd, src, spare) }
}
