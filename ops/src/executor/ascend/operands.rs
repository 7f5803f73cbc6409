//! Tells the kernel where a call's tensors are. It takes one stride for each, so a tensor that
//! needs more is replaced by a contiguous copy.

use shmem_ascend::sys;

use crate::call::Call;
use crate::ir::{Operand, Role, Span};
use crate::tensor::{Axis, Device, View};

/// Where the kernel is to find a view.
pub enum Placement {
    /// Where and how the view says.
    AsViewed,
    /// There, but in FRACTAL_NZ.
    Fractal,
    /// In a row-major copy, which is filled from it unless it is only written.
    Copy(*mut u8),
}

/// What the caller's framework does for a call on a device.
pub trait DeviceFramework {
    /// Copies `view` if it `must_copy`, or if its memory is not laid out as it says. But memory that is
    /// exactly a FRACTAL_NZ matrix of `fractal_shape` stays where it is.
    fn place(
        &mut self,
        view: &View,
        operand: Operand,
        must_copy: bool,
        fractal_shape: Option<[usize; 2]>,
    ) -> Result<Placement, String>;

    /// Fails unless `device` is the group's.
    fn accepts(&self, device: Device) -> Result<(), String>;

    /// Fails if the user has interrupted this thread.
    fn check_interrupt(&self) -> shmem_symm::Result<()>;

    /// Where a launch comes after all the framework's earlier work.
    fn stream(&mut self) -> Result<sys::AscendStream, String>;

    /// The address of a copy of `bytes` on the device, which lasts as long as the call.
    fn upload(&mut self, bytes: &[u8]) -> Result<*mut u8, String>;

    /// What the latest upload holds now.
    fn download(&mut self) -> Result<Vec<u8>, String>;

    /// Queues the copies from the contiguous copies that the call may write.
    fn copy_back(&mut self) -> Result<(), String>;
}

pub type Addresses = [sys::AscendOperand; sys::ASCEND_MAX_OPERANDS as usize];

pub fn locate(
    call: &Call,
    aligns_weight: [bool; 2],
    framework: &mut dyn DeviceFramework,
) -> Result<Addresses, String> {
    let mut operands = Addresses::default();
    for (index, (&(operand, _), view)) in
        call.problem.operands.0.iter().zip(&call.views).enumerate()
    {
        if view.matrix().size_bytes() == 0 {
            continue;
        }
        if operand.role == Role::HostTable {
            let bytes: Vec<_> =
                call.host_table.iter().flat_map(|word| word.to_ne_bytes()).collect();
            let (address, stride_elems) =
                (framework.upload(&bytes)? as u64, view.cols.count() as u64);
            operands[index] = sys::AscendOperand { address, stride_elems, ..Default::default() };
            continue;
        }
        // Only vector lanes read a bias, and they can load the same row again and again.
        let by_rows = stride_elems(&view.rows, &view.cols, operand.role == Role::Addend)
            // A column of scales is loaded as one run.
            .filter(|&stride_elems| operand.role != Role::RowScales || stride_elems == 1);
        let by_cols =
            stride_elems(&view.cols, &view.rows, false).filter(|_| operand.role == Role::Weight);
        let (rows, cols) = (view.rows.count(), view.cols.count());
        let column_major = by_rows.is_none();
        let in_place = by_rows.or(by_cols);
        let (lines, is_aligned) = match column_major {
            true => ([cols, rows], aligns_weight[0]),
            false => ([rows, cols], aligns_weight[1]),
        };
        let is_whole_weight = operand.role == Role::Weight && in_place == Some(lines[1]);
        let fractal_shape = (is_whole_weight && is_aligned).then_some(lines);
        let (data, stride_elems, column_major, is_fractal) =
            match framework.place(view, operand, in_place.is_none(), fractal_shape)? {
                Placement::AsViewed => {
                    (view.data, in_place.ok_or("the framework made no copy")?, column_major, false)
                }
                Placement::Fractal => {
                    (view.data, lines[0].next_multiple_of(16), column_major, true)
                }
                Placement::Copy(data) => (data, cols, false, false),
            };
        operands[index] = sys::AscendOperand {
            address: data as u64,
            stride_elems: stride_elems as u64,
            column_major: column_major.into(),
            is_fractal: is_fractal.into(),
        };
    }
    Ok(operands)
}

/// The distance between the lines that `outer` counts, if it is even and each is contiguous.
fn stride_elems(outer: &Axis, inner: &Axis, may_overlap: bool) -> Option<usize> {
    let even = |axis: &Axis, if_single| {
        let (_, run) = axis.runs(Span::to(axis.count())).next()?;
        (run.len == axis.count()).then_some(if run.len == 1 { if_single } else { run.stride_elems })
    };
    let stride_elems = even(outer, inner.count())?;
    (even(inner, 1)? == 1 && (may_overlap || stride_elems >= inner.count())).then_some(stride_elems)
}
