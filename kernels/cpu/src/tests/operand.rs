//! Matrices in many layouts, between guard pages.

use std::{fmt, ptr, slice};

use half::{bf16, f16};

use super::Random;
use crate::{Axis, Elem, Mat, MatMut};

/// Fills the gaps between elements. It is a NaN in every float type, so a stray read shows.
const GAP: u8 = 0xFF;
/// A multiple of every page size.
const GUARD_BYTES: usize = 64 << 10;

#[derive(Copy, Clone, Debug, PartialEq)]
pub(super) enum Layout {
    RowMajor,
    ColMajor,
    PaddedRows,
    PaddedCols,
    TableRows,
    TableCols,
    Scattered,
    SameRows,
    SameCols,
    Constant,
    /// Row-major, with the last row more than 2^31 elements from the first.
    FarRows,
    FarCols,
}
use Layout::*;

pub(super) const OUTPUTS: &[Layout] = INPUTS.split_at(7).0;
pub(super) const INPUTS: &[Layout] = &[
    RowMajor, ColMajor, PaddedRows, PaddedCols, TableRows, TableCols, Scattered, SameRows,
    SameCols, Constant,
];

pub(super) struct Operand {
    pub elem: Elem,
    layout: Layout,
    /// The offsets of the rows and of the columns, and their strides unless they form a table.
    axes: [(Vec<usize>, Option<usize>); 2],
    mapping: (*mut u8, usize),
    start: *mut u8,
    len_bytes: usize,
}

impl Operand {
    /// A matrix whose first or last byte, at random, touches a guard page.
    pub fn new(random: &mut Random, elem: Elem, (m, n): (usize, usize), layout: Layout) -> Self {
        let even = |len, stride| ((0..len).map(|i| i * stride).collect(), Some(stride));
        let table = |len, stride| ((0..len).map(|i| ((len - i) ^ 1) * stride).collect(), None);
        let far = |len: usize| even(len, (1 << 31) / (len.max(2) - 1) + 1);
        let axes: [(Vec<usize>, _); 2] = match layout {
            RowMajor => [even(m, n), even(n, 1)],
            ColMajor => [even(m, 1), even(n, m)],
            PaddedRows => [even(m, n + 3), even(n, 1)],
            PaddedCols => [even(m, 1), even(n, m + 3)],
            TableRows => [table(m, n + 1), even(n, 1)],
            TableCols => [even(m, 1), table(n, m + 1)],
            Scattered => [even(m, 2 * n + 1), even(n, 2)],
            SameRows => [even(m, 0), even(n, 1)],
            SameCols => [even(m, 1), even(n, 0)],
            Constant => [even(m, 0), even(n, 0)],
            FarRows => [far(m), even(n, 1)],
            FarCols => [even(m, 1), far(n)],
        };
        let last = axes[0].0.iter().max().zip(axes[1].0.iter().max());
        let len_bytes = last.map_or(0, |(row, col)| (row + col + 1) * elem.size_bytes());
        let open_bytes = len_bytes.max(1).next_multiple_of(GUARD_BYTES);
        let skip_bytes = random.pick(&[0, open_bytes - len_bytes]);
        let map_bytes = open_bytes + 2 * GUARD_BYTES;
        // SAFETY: everything touched lies inside the fresh mapping.
        unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let base = libc::mmap(ptr::null_mut(), map_bytes, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(base, libc::MAP_FAILED);
            let open = base.add(GUARD_BYTES);
            assert_eq!(libc::mprotect(open, open_bytes, libc::PROT_READ | libc::PROT_WRITE), 0);
            let start = open.add(skip_bytes).cast::<u8>();
            // Far rows are mostly gaps, which stay untouched.
            let len_bytes = if matches!(layout, FarRows | FarCols) { 0 } else { len_bytes };
            start.write_bytes(GAP, len_bytes);
            Self { elem, layout, axes, mapping: (base.cast(), map_bytes), start, len_bytes }
        }
    }

    /// An operand of one of `layouts`.
    pub fn any(random: &mut Random, elem: Elem, shape: (usize, usize), layouts: &[Layout]) -> Self {
        let layout = random.pick(layouts);
        Self::new(random, elem, shape, layout)
    }

    pub fn indices(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (m, n) = self.mat().shape();
        (0..m).flat_map(move |i| (0..n).map(move |j| (i, j)))
    }

    fn axis(&self, which: usize) -> Axis<'_> {
        let (offsets, stride) = &self.axes[which];
        stride.map_or(Axis::Table(offsets), |stride| Axis::strided(offsets.len(), stride))
    }

    pub fn mat(&self) -> Mat<'_> {
        // SAFETY: the mapping covers every element.
        unsafe { Mat::from_raw(self.start, self.elem, self.axis(0), self.axis(1)) }
    }

    pub fn mat_mut(&self) -> MatMut<'_> {
        // SAFETY: the mapping covers every element, and tests hold no `bytes` across a call.
        unsafe { MatMut::from_raw(self.start, self.elem, self.axis(0), self.axis(1)) }
    }

    fn element(&self, i: usize, j: usize) -> *mut [u8] {
        let offset_bytes = (self.axes[0].0[i] + self.axes[1].0[j]) * self.elem.size_bytes();
        ptr::slice_from_raw_parts_mut(self.start.wrapping_add(offset_bytes), self.elem.size_bytes())
    }

    pub fn bytes(&self, i: usize, j: usize) -> &[u8] {
        // SAFETY: the mapping covers every element.
        unsafe { &*self.element(i, j) }
    }

    pub fn bytes_mut(&mut self, i: usize, j: usize) -> &mut [u8] {
        // SAFETY: the mapping covers every element.
        unsafe { &mut *self.element(i, j) }
    }

    pub fn get(&self, i: usize, j: usize) -> f32 {
        let bytes = self.bytes(i, j);
        match self.elem {
            Elem::F16 => f16::from_ne_bytes(bytes.try_into().unwrap()).to_f32(),
            Elem::BF16 => bf16::from_ne_bytes(bytes.try_into().unwrap()).to_f32(),
            _ => f32::from_ne_bytes(bytes.try_into().unwrap()),
        }
    }

    pub fn set(&mut self, i: usize, j: usize, value: f32) {
        let bytes = encode(self.elem, value);
        self.bytes_mut(i, j).copy_from_slice(&bytes);
    }

    pub fn filled(mut self, mut value: impl FnMut() -> f32) -> Self {
        self.indices().for_each(|(i, j)| self.set(i, j, value()));
        self
    }

    pub fn with_random_bits(mut self, random: &mut Random) -> Self {
        self.indices().for_each(|(i, j)| self.bytes_mut(i, j).fill_with(|| random.bits() as u8));
        self
    }

    /// Checks that only elements were written, and wipes them.
    pub fn assert_gaps_intact(&mut self) {
        self.indices().for_each(|(i, j)| self.bytes_mut(i, j).fill(GAP));
        // SAFETY: the mapping covers these bytes.
        let bytes = unsafe { slice::from_raw_parts(self.start, self.len_bytes) };
        assert!(bytes.iter().all(|&byte| byte == GAP), "a gap in {self:?} was written");
    }
}

/// `value`, rounded to nearest even.
pub(super) fn encode(elem: Elem, value: f32) -> Vec<u8> {
    let value = if value.is_nan() { f32::from_bits(0x7FC0_0000) } else { value };
    match elem {
        Elem::F16 => f16::from_f32(value).to_ne_bytes().into(),
        Elem::BF16 => bf16::from_f32(value).to_ne_bytes().into(),
        _ => value.to_ne_bytes().into(),
    }
}

impl fmt::Debug for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:?} {:?}", self.elem, self.mat().shape(), self.layout)
    }
}

impl Drop for Operand {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no view outlives `self`.
        unsafe { libc::munmap(self.mapping.0.cast(), self.mapping.1) };
    }
}
