//! Borrowed views of matrices.

use std::ops::Range;

use crate::{Elem, Scalar};

/// Where the indices of one dimension lie.
#[derive(Copy, Clone, Debug)]
pub enum Axis<'a> {
    /// Evenly spaced indices.
    Strided {
        /// The number of indices.
        len: usize,
        /// The distance between neighbours; 0 repeats one element.
        stride_elems: usize,
    },
    /// The element offset of each index.
    Table(&'a [usize]),
}

impl Axis<'_> {
    /// Shorthand for [`Axis::Strided`].
    #[inline]
    pub const fn strided(len: usize, stride_elems: usize) -> Self {
        Self::Strided { len, stride_elems }
    }

    /// The number of indices.
    #[inline]
    pub const fn len(self) -> usize {
        match self {
            Self::Strided { len, .. } => len,
            Self::Table(offsets) => offsets.len(),
        }
    }

    /// Whether there are no indices.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The offset in elements of `index`, which should be below [`len`](Self::len).
    #[inline(always)]
    pub fn offset(self, index: usize) -> usize {
        match self {
            Self::Strided { stride_elems, .. } => index.wrapping_mul(stride_elems),
            Self::Table(offsets) => offsets[index],
        }
    }

    #[inline(always)]
    pub(crate) fn stride_elems(self) -> Option<usize> {
        match self {
            Self::Strided { stride_elems, .. } => Some(stride_elems),
            Self::Table(_) => None,
        }
    }

    /// Whether consecutive indices are neighbours in memory.
    #[inline(always)]
    pub(crate) fn is_contiguous(self) -> bool {
        self.stride_elems() == Some(1) || self.len() <= 1
    }

    /// The indices in `range`, and the offset from which they count.
    #[inline]
    fn slice(self, range: Range<usize>) -> (Self, usize) {
        assert!(range.end <= self.len(), "the block lies outside the matrix");
        match self {
            Self::Strided { stride_elems, .. } => {
                (Self::strided(range.len(), stride_elems), self.offset(range.start))
            }
            Self::Table(offsets) => (Self::Table(&offsets[range]), 0),
        }
    }

    /// The largest offset, or `None` if it overflows.
    fn max_offset(self) -> Option<usize> {
        match self {
            Self::Strided { len, stride_elems } => len.saturating_sub(1).checked_mul(stride_elems),
            Self::Table(offsets) => offsets.iter().copied().max(),
        }
    }
}

fn assert_fits(len_elems: usize, rows: Axis<'_>, cols: Axis<'_>) {
    let last = || rows.max_offset()?.checked_add(cols.max_offset()?);
    let fits = rows.is_empty() || cols.is_empty() || last().is_some_and(|last| last < len_elems);
    assert!(fits, "the matrix does not fit in a slice of {len_elems} elements");
}

/// A matrix to read. Element `(i, j)` lies `rows.offset(i) + cols.offset(j)` elements past the pointer.
#[derive(Copy, Clone, Debug)]
pub struct Mat<'a> {
    ptr: *const u8,
    elem: Elem,
    rows: Axis<'a>,
    cols: Axis<'a>,
}

impl<'a> Mat<'a> {
    /// Views a slice.
    ///
    /// # Panics
    /// If an element lies outside `data`.
    pub fn new<T: Scalar>(data: &'a [T], rows: Axis<'a>, cols: Axis<'a>) -> Self {
        assert_fits(data.len(), rows, cols);
        Self { ptr: data.as_ptr().cast(), elem: T::ELEM, rows, cols }
    }

    /// Views raw memory, which need not be aligned.
    ///
    /// # Safety
    /// During every call that is given the view, all its elements are readable and nobody else
    /// writes them.
    #[inline]
    pub unsafe fn from_raw(ptr: *const u8, elem: Elem, rows: Axis<'a>, cols: Axis<'a>) -> Self {
        Self { ptr, elem, rows, cols }
    }

    /// The address from which offsets count.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.ptr
    }

    /// The element type.
    #[inline]
    pub fn elem(&self) -> Elem {
        self.elem
    }

    /// The axis of the first index.
    #[inline]
    pub fn rows(&self) -> Axis<'a> {
        self.rows
    }

    /// The axis of the second index.
    #[inline]
    pub fn cols(&self) -> Axis<'a> {
        self.cols
    }

    /// The numbers of rows and columns.
    #[inline]
    pub fn shape(&self) -> (usize, usize) {
        (self.rows.len(), self.cols.len())
    }

    /// The same elements with the axes swapped.
    #[inline]
    pub fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows, ..self }
    }

    /// A rectangular part.
    ///
    /// # Panics
    /// If a range reaches outside the matrix.
    #[inline]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let ((rows, row_offset), (cols, col_offset)) =
            (self.rows.slice(rows), self.cols.slice(cols));
        Self { ptr: self.past(row_offset.wrapping_add(col_offset)), rows, cols, ..self }
    }

    /// The address of element `(i, j)`.
    #[inline(always)]
    pub(crate) fn at(&self, i: usize, j: usize) -> *const u8 {
        self.past(self.rows.offset(i).wrapping_add(self.cols.offset(j)))
    }

    #[inline(always)]
    fn past(&self, offset_elems: usize) -> *const u8 {
        self.ptr.wrapping_add(offset_elems.wrapping_mul(self.elem.size_bytes()))
    }

    /// Whether columns hold longer contiguous runs than rows do.
    #[inline]
    pub(crate) fn is_column_major(&self) -> bool {
        let run_elems = |axis: Axis<'_>| if axis.is_contiguous() { axis.len() } else { 1 };
        run_elems(self.rows) > run_elems(self.cols)
    }
}

/// A matrix to write, addressed like a [`Mat`]. Its copies share the elements, as `&Cell`s do.
#[derive(Copy, Clone, Debug)]
pub struct MatMut<'a>(Mat<'a>);

impl<'a> MatMut<'a> {
    /// Views a slice.
    ///
    /// # Panics
    /// If an element lies outside `data`.
    pub fn new<T: Scalar>(data: &'a mut [T], rows: Axis<'a>, cols: Axis<'a>) -> Self {
        assert_fits(data.len(), rows, cols);
        Self(Mat { ptr: data.as_mut_ptr().cast(), elem: T::ELEM, rows, cols })
    }

    /// Views raw memory, which need not be aligned.
    ///
    /// # Safety
    /// During every call that is given the view, all its elements are writable, nobody else
    /// touches them, and no input overlaps them unless the function allows it.
    #[inline]
    pub unsafe fn from_raw(ptr: *mut u8, elem: Elem, rows: Axis<'a>, cols: Axis<'a>) -> Self {
        Self(Mat { ptr, elem, rows, cols })
    }

    /// The address from which offsets count.
    #[inline]
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.0.ptr.cast_mut()
    }

    /// The element type.
    #[inline]
    pub fn elem(&self) -> Elem {
        self.0.elem
    }

    /// The axis of the first index.
    #[inline]
    pub fn rows(&self) -> Axis<'a> {
        self.0.rows
    }

    /// The axis of the second index.
    #[inline]
    pub fn cols(&self) -> Axis<'a> {
        self.0.cols
    }

    /// The numbers of rows and columns.
    #[inline]
    pub fn shape(&self) -> (usize, usize) {
        self.0.shape()
    }

    /// The same elements with the axes swapped.
    #[inline]
    pub fn transposed(self) -> Self {
        Self(self.0.transposed())
    }

    /// A rectangular part.
    ///
    /// # Panics
    /// If a range reaches outside the matrix.
    #[inline]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self(self.0.block(rows, cols))
    }

    #[inline(always)]
    pub(crate) fn as_mat(self) -> Mat<'a> {
        self.0
    }

    /// The address of element `(i, j)`.
    #[inline(always)]
    pub(crate) fn at(&self, i: usize, j: usize) -> *mut u8 {
        self.0.at(i, j).cast_mut()
    }
}

/// Cuts `range` into pieces of `step` indices; the last may be shorter.
#[inline(always)]
pub(crate) fn pieces(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    let mut rest = range;
    std::iter::from_fn(move || {
        let piece = rest.start..rest.end.min(rest.start + step);
        rest.start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

/// The step that cuts `len` into the fewest pieces of at most `max`, as evenly as multiples of
/// `unit` allow. `max` is such a multiple.
pub(crate) fn even_step(len: usize, max: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(max)).next_multiple_of(unit)
}
