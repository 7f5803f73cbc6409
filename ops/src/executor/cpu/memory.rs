//! Finds a region's elements in this process's memory.

use shmem_cpu::{Axis, Mat, MatMut};
use shmem_symm::ActiveCall;

use crate::ir::{Buffer, Elem, Region, Span};
use crate::tensor::{self, View};

/// The buffers of one call.
pub struct Memory<'a> {
    pub views: &'a [View],
    /// A rank without peers has no heap.
    pub heaps: Option<&'a ActiveCall<'a>>,
}

/// What the kernels need to know of a type.
pub fn kernel_elem(elem: Elem) -> shmem_cpu::Elem {
    match elem {
        Elem::F16 => shmem_cpu::Elem::F16,
        Elem::BF16 => shmem_cpu::Elem::BF16,
        Elem::F32 => shmem_cpu::Elem::F32,
        Elem::I8 => shmem_cpu::Elem::I8,
        _ => shmem_cpu::Elem::Bytes(elem.size_bytes() as u8),
    }
}

/// A region whose bounds have been checked.
pub struct Located {
    data: *mut u8,
    elem: shmem_cpu::Elem,
    rows: Offsets,
    cols: Offsets,
}

enum Offsets {
    Even { len: usize, stride_elems: usize },
    Uneven(Vec<usize>),
}

impl Memory<'_> {
    pub fn locate(&self, region: Region) -> Located {
        let (elem, block) = (kernel_elem(region.elem), region.block);
        match region.buffer {
            Buffer::Heap(_) => {
                let (stage, bytes) = region.in_heap().expect("it is in a heap");
                Located {
                    data: self.heaps.expect("the plan has peers").address(
                        stage.rank,
                        bytes.start,
                        bytes.len,
                    ),
                    elem,
                    rows: Offsets::Even { len: block.rows.len, stride_elems: stage.stride_elems },
                    cols: Offsets::Even { len: block.cols.len, stride_elems: 1 },
                }
            }
            Buffer::Loan { .. } => panic!("a loan is in another process"),
            Buffer::Operand(index) => {
                let view = &self.views[index];
                assert_eq!(region.elem, view.elem);
                let (row_elems, rows) = Offsets::new(&view.rows, block.rows);
                let (col_elems, cols) = Offsets::new(&view.cols, block.cols);
                let data = view.data.wrapping_add((row_elems + col_elems) * elem.size_bytes());
                Located { data, elem, rows, cols }
            }
        }
    }
}

impl Located {
    /// The bytes of one contiguous row.
    pub fn row(&self) -> *mut [u8] {
        let (rows, cols) = (self.rows.axis(), self.cols.axis());
        assert!(rows.len() == 1 && (cols.len() == 1 || cols.offset(1) == 1), "it is not a row");
        assert!(matches!(self.cols, Offsets::Even { .. }), "it has gaps");
        std::ptr::slice_from_raw_parts_mut(self.data, cols.len() * self.elem.size_bytes())
    }

    /// # Safety
    /// The buffer must be alive, and nobody may write the region while the result lives.
    pub unsafe fn read(&self) -> Mat<'_> {
        // SAFETY: the region is within its buffer, and the caller vouches for the rest.
        unsafe { Mat::from_raw(self.data, self.elem, self.rows.axis(), self.cols.axis()) }
    }

    /// # Safety
    /// The buffer must be alive, and nobody else may touch the region while the result lives.
    pub unsafe fn write(&self) -> MatMut<'_> {
        // SAFETY: the region is within its buffer, and the caller vouches for the rest.
        unsafe { MatMut::from_raw(self.data, self.elem, self.rows.axis(), self.cols.axis()) }
    }
}

impl Offsets {
    /// The offsets of `span`, and what they count from.
    fn new(axis: &tensor::Axis, span: Span) -> (usize, Self) {
        assert!(span.end() <= axis.count(), "{span:?} is outside its operand");
        match axis.runs(span).next() {
            None => (0, Self::Even { len: 0, stride_elems: 1 }),
            Some((start_elems, run)) if run.len == span.len => {
                (start_elems, Self::Even { len: run.len, stride_elems: run.stride_elems })
            }
            Some(_) => {
                let mut table = Vec::with_capacity(span.len);
                for (start_elems, run) in axis.runs(span) {
                    table.extend((0..run.len).map(|index| start_elems + index * run.stride_elems));
                }
                (0, Self::Uneven(table))
            }
        }
    }

    fn axis(&self) -> Axis<'_> {
        match *self {
            Self::Even { len, stride_elems } => Axis::Strided { len, stride_elems },
            Self::Uneven(ref table) => Axis::Table(table),
        }
    }
}
