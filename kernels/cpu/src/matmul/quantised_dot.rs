//! Few rows of `a` against a quantised `b` that is contiguous along K: dot products.
//!
//! All lanes of a vector share one scale, so nothing is transposed. This is the walk over the tile,
//! and a [`DotKernel`] does the arithmetic.

use std::ops::Range;

use super::Factors;
use super::quantised::{Quantised, widen_scales};
use crate::Mat;
use crate::mat::{even_step, pieces};
use crate::scratch::{Scratch, padded_words};
use crate::side_by_side::SideBySide;
use crate::simd::{QUAD_LANES, Simd, sum_lanes};

/// The columns of `b` in a register tile.
pub(super) const TILE_COLS: usize = QUAD_LANES;
const BLOCK_COLS: usize = 4096;
const BLOCK_DEPTH: usize = 8192;

/// The rows of `a` in a register tile.
pub(super) const fn tile_rows<S: Simd>() -> usize {
    S::REGISTERS / 8
}

pub(super) type TileSums<S, const ROWS: usize> = [[<S as Simd>::Vector; TILE_COLS]; ROWS];

pub(super) trait DotKernel: Copy {
    type Simd: Simd;
    /// The bits of the integers that it reads.
    const BITS: usize;
    /// The elements along K that it takes at a time.
    const STEP_ELEMS: usize;

    fn simd(self) -> Self::Simd;
    /// Like [`Simd::enter`], with all the instructions that it needs.
    fn enter(self, body: impl FnOnce());

    /// Packs `a`, which consists of whole steps, by way of `spare`. Returns the words of a row.
    fn pack(self, a: Mat<'_>, spare: &mut [f32], dst: &mut [f32]) -> usize;

    /// Vectors whose lanes add up to the products of each row with each column.
    ///
    /// # Safety
    /// `a` has `ROWS` packed rows as deep as the columns, which have this kernel's integers.
    unsafe fn dots<const ROWS: usize>(
        self,
        a: &[f32],
        row_words: usize,
        cols: &Columns<'_>,
    ) -> TileSums<Self::Simd, ROWS>;
}

/// The columns of a register tile: the same lane of that many panels.
pub(super) struct Columns<'a> {
    pub values: SideBySide<TILE_COLS>,
    /// From [`widen_scales`].
    scales: &'a [f32],
    /// The kernel's steps in the first group, in each other one, and in all.
    steps: [usize; 3],
}

impl Columns<'_> {
    /// Gives `visit` the steps of each group, and each column's scale and zero in it.
    #[inline(always)]
    pub(super) fn for_each_group<S: Simd>(
        &self,
        simd: S,
        mut visit: impl FnMut(Range<usize>, [[S::Vector; 2]; TILE_COLS]),
    ) {
        let [mut end, group_steps, steps] = self.steps;
        let (mut start, lane) = (0, self.values.indices[0] % S::LANES);
        for group in self.scales.chunks_exact(TILE_COLS * 2 * S::LANES) {
            let mut scales = [[simd.splat(0.0); 2]; TILE_COLS];
            for (index, v) in scales.as_flattened_mut().iter_mut().enumerate() {
                *v = simd.splat(group[index * S::LANES + lane]);
            }
            visit(start..end.min(steps), scales);
            (start, end) = (end, end + group_steps);
        }
    }
}

/// Whether `K` can read the tile's `b`.
pub(super) fn fits<K: DotKernel>(factors: &Factors<'_>) -> bool {
    let fits = |b: Quantised<'_>| {
        b.bits() == K::BITS && b.values.rows().is_contiguous() && b.is_in_runs_of(K::STEP_ELEMS)
    };
    factors.quantised().is_some_and(fits)
}

pub(super) fn multiply<K: DotKernel>(kernel: K, factors: Factors<'_>, scratch: Scratch<'_>) {
    assert!(fits::<K>(&factors));
    let (simd, (m, k, n)) = (kernel.simd(), factors.tile.shape());
    for block in pieces(0..n, BLOCK_COLS).map(|cols| factors.block(0..m, cols)) {
        let (b, n) = (block.quantised().expect("it fits"), block.tile.b.cols().len());
        let stride_words = padded_words(n.next_multiple_of(TILE_COLS * K::Simd::LANES));
        let sums = &mut scratch.sums[..m * stride_words];
        sums.fill(0.0);
        for depth in pieces(0..k, even_step(k, BLOCK_DEPTH, K::STEP_ELEMS)) {
            let a = block.tile.a.block(0..m, depth.clone());
            let row_words = kernel.pack(a, scratch.rows, scratch.panels);
            let a = &scratch.panels[..m * row_words];
            for cols in pieces(0..n, TILE_COLS * K::Simd::LANES) {
                let (sums, b) = (&mut sums[cols.start..], b.block(depth.clone(), cols));
                widen_scales(simd, b, TILE_COLS, scratch.rows);
                for rows in pieces(0..m, even_step(m, tile_rows::<K::Simd>(), 1)) {
                    let add = match rows.len() {
                        1 => add::<K, 1>,
                        3 if const { tile_rows::<K::Simd>() >= 3 } => add::<K, 3>,
                        4 if const { tile_rows::<K::Simd>() >= 4 } => add::<K, 4>,
                        _ => add::<K, 2>,
                    };
                    let a = &a[rows.start * row_words..rows.end * row_words];
                    let sums = &mut sums[rows.start * stride_words..];
                    // SAFETY: these rows were just packed, and `fits` checked `b`.
                    unsafe { add(kernel, a, b, scratch.rows, sums, stride_words) };
                }
            }
        }
        block.tile.finish(simd, sums, stride_words, scratch.spare);
    }
}

/// Adds the products to the rows of `sums`, which have room for the columns past the end. `scales`
/// starts with those of `b`.
///
/// # Safety
/// As for [`DotKernel::dots`], and `a` has nothing else.
unsafe fn add<K: DotKernel, const ROWS: usize>(
    kernel: K,
    a: &[f32],
    b: Quantised<'_>,
    scales: &[f32],
    sums: &mut [f32],
    stride_words: usize,
) {
    let scales = &scales[..b.scales.values.rows().len() * TILE_COLS * 2 * K::Simd::LANES];
    let steps =
        [b.first_group_rows(), b.scales.group_rows, b.depth].map(|rows| rows / K::STEP_ELEMS);
    kernel.enter(
        #[inline(always)]
        move || {
            for values in SideBySide::in_parts(b.values.transposed(), K::Simd::LANES) {
                let cols = Columns { values, scales, steps };
                // SAFETY: the caller vouches for both.
                let dots = unsafe { kernel.dots::<ROWS>(a, a.len() / ROWS, &cols) };
                for (i, dots) in dots.into_iter().enumerate() {
                    let sums = &mut sums[i * stride_words..][..TILE_COLS * K::Simd::LANES];
                    for (j, dot) in
                        values.indices.into_iter().zip(sum_lanes::<f32, _, _>(kernel.simd(), dots))
                    {
                        sums[j] += dot;
                    }
                }
            }
        },
    );
}
