//! Ways to cut a block into nearly equal pieces.

use crate::ir::{Block, Elem, Matrix, Profile, Span};

/// A cut of one axis.
#[derive(Clone, Copy)]
pub struct Cut {
    len: usize,
    pub count: usize,
    granule: usize,
}

impl Cut {
    /// The fewest pieces that are no longer than `longest`, but `at_least` if there is room.
    pub fn new(len: usize, longest: usize, at_least: usize, granule: usize) -> Self {
        let at_least = at_least.min(len).max(1);
        let fine = len < at_least * granule || longest < granule;
        let granule = if fine { 1 } else { granule };
        let count = match len <= longest {
            true => 1,
            false => len.div_ceil(granule).div_ceil(longest.max(1) / granule),
        };
        Self { len, count: count.max(at_least), granule }
    }

    pub fn longest(self) -> usize {
        self.piece(Span::to(self.len), 0).len
    }

    pub fn pieces(self) -> impl Iterator<Item = Span> + Clone {
        (0..self.count).map(move |index| self.piece(Span::to(self.len), index))
    }

    fn piece(self, of: Span, index: usize) -> Span {
        of.piece(index, self.count, self.granule)
    }
}

/// A cut of both axes.
#[derive(Clone, Copy)]
pub struct Grid {
    pub rows: Cut,
    pub cols: Cut,
}

impl Grid {
    /// Pieces of at most `limit_elems` that keep rows whole if they can, for data that only moves.
    pub fn for_copies(size: Block, limit_elems: usize, granule: usize) -> Self {
        let cols = Cut::new(size.cols.len, limit_elems, 1, granule);
        Self { rows: Cut::new(size.rows.len, limit_elems / cols.longest().max(1), 1, 1), cols }
    }

    /// Pieces of at most `limit_elems`, in at least `turns` rows of them, for a matmul to make.
    /// Each costs a pass over its rows of `a` and its columns of `b`, so neither side is thin.
    pub fn for_products(size: Block, limit_elems: usize, turns: usize, profile: &Profile) -> Self {
        let whole_rows = limit_elems / size.cols.len.max(1);
        let tallest = whole_rows.max(profile.chunk_rows.min(limit_elems.isqrt()));
        let rows = Cut::new(size.rows.len, tallest, turns, profile.granule);
        let widest = limit_elems / rows.longest().max(1);
        Self { rows, cols: Cut::new(size.cols.len, widest, 1, profile.granule) }
    }

    /// Matmul tiles for `lanes` cores, as square as that many allow.
    pub(super) fn for_lanes(size: Block, lanes: usize, profile: &Profile) -> Self {
        let (rows, cols) = (size.rows.len, size.cols.len);
        let down = (1..=lanes)
            .filter(|&down| lanes.is_multiple_of(down))
            .min_by_key(|&down| rows.div_ceil(down) + cols.div_ceil(lanes / down))
            .expect("there is a lane");
        let [tallest, widest] = profile.max_tile;
        let [most_down, most_across] =
            [0, 1].map(|axis| [rows, cols][axis] / profile.min_tile[axis]);
        let down = down.min(most_down).max(1);
        Self {
            rows: Cut::new(rows, tallest, down, profile.granule),
            cols: Cut::new(cols, widest, (lanes / down).min(most_across), profile.granule),
        }
    }

    /// One strip for each of `lanes` cores, of whole rows if there are enough.
    pub(super) fn strips(size: Block, lanes: usize, granule: usize) -> Self {
        let (rows, cols) = (size.rows.len, size.cols.len);
        let (down, across) = if rows >= 4 * lanes { (lanes, 1) } else { (1, lanes) };
        Self { rows: Cut::new(rows, rows, down, 1), cols: Cut::new(cols, cols, across, granule) }
    }

    pub fn count(self) -> usize {
        self.rows.count * self.cols.count
    }

    /// A matrix that can hold any one piece.
    pub fn largest(self, elem: Elem) -> Matrix {
        Matrix { rows: self.rows.longest(), cols: self.cols.longest(), elem }
    }

    /// Piece `index` of `whole`, which may be smaller than the block that the grid was made for.
    pub fn block(self, whole: Block, index: usize) -> Block {
        Block {
            rows: self.rows.piece(whole.rows, index / self.cols.count),
            cols: self.cols.piece(whole.cols, index % self.cols.count),
        }
    }

    /// The pieces, column by column within each band of `band` rows of them.
    pub(super) fn swizzled(self, band: usize) -> impl Iterator<Item = Block> {
        let (whole, across) = (Block::sized(self.rows.len, self.cols.len), self.cols.count);
        (0..self.count()).map(move |index| {
            let (top, within) = (index / (band * across) * band, index % (band * across));
            let height = band.min(self.rows.count - top);
            self.block(whole, (top + within % height) * across + within / height)
        })
    }

    /// The pieces, row by row, counted from the block's own corner.
    pub fn blocks(self) -> impl Iterator<Item = Block> {
        let whole = Block::sized(self.rows.len, self.cols.len);
        (0..self.count()).map(move |index| self.block(whole, index))
    }
}
