//! The C interface through which `race.py` runs the engines on torch's own tensors.

use std::ffi::{CStr, c_char};

use shmem_cpu::{Axis, Elem, Engine, Mat, MatMut, Tile, engines};

/// The types, in the order in which `race.py` numbers them.
const ELEMS: [Elem; 3] = [Elem::BF16, Elem::F16, Elem::F32];

/// A two-dimensional tensor.
#[repr(C)]
pub struct Tensor {
    ptr: *mut u8,
    elem: usize,
    shape: [usize; 2],
    strides_elems: [usize; 2],
}

// Only `race.py` makes a `Tensor`, from a live torch tensor, and its outputs overlap no input.
impl Tensor {
    fn axis(&self, dim: usize) -> Axis<'_> {
        Axis::strided(self.shape[dim], self.strides_elems[dim])
    }

    fn mat(&self) -> Mat<'_> {
        // SAFETY: the fields describe a live tensor.
        unsafe { Mat::from_raw(self.ptr, ELEMS[self.elem], self.axis(0), self.axis(1)) }
    }

    fn mat_mut(&self) -> MatMut<'_> {
        // SAFETY: the fields describe a live tensor that overlaps no input.
        unsafe { MatMut::from_raw(self.ptr, ELEMS[self.elem], self.axis(0), self.axis(1)) }
    }
}

/// The index of the engine of this name, or -1 if the CPU has none.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn find_engine(name: *const c_char) -> isize {
    // SAFETY: the caller vouches for the string.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    let is_named = |engine: &&dyn Engine| engine.name().as_bytes() == name;
    engines().iter().position(is_named).map_or(-1, |index| index as isize)
}

/// See [`Engine::peak_gflops`].
#[unsafe(no_mangle)]
pub extern "C" fn peak_gflops(engine: usize, elem: usize) -> f64 {
    engines()[engine].peak_gflops(ELEMS[elem]).unwrap_or(f64::NAN)
}

/// Computes `c = a @ b` in tiles of `chunk_rows` rows, `repeats` times.
#[unsafe(no_mangle)]
pub extern "C" fn matmul(
    engine: usize,
    [a, b, c]: &[Tensor; 3],
    chunk_rows: usize,
    repeats: usize,
) {
    let ([m, k], [_, n]) = (a.shape, b.shape);
    for _ in 0..repeats {
        for start in (0..m).step_by(chunk_rows) {
            let rows = start..m.min(start + chunk_rows);
            let (a, c) = (a.mat().block(rows.clone(), 0..k), c.mat_mut().block(rows, 0..n));
            engines()[engine].matmul(Tile { a, b: b.mat(), addend: None, c });
        }
    }
}

/// See [`shmem_cpu::copy`].
#[unsafe(no_mangle)]
pub extern "C" fn copy([src, dst]: &[Tensor; 2]) {
    shmem_cpu::copy(src.mat(), dst.mat_mut());
}

/// Computes `dst = first + second` with [`shmem_cpu::reduce`].
#[unsafe(no_mangle)]
pub extern "C" fn add([first, second, dst]: &[Tensor; 3]) {
    shmem_cpu::reduce(&[first.mat(), second.mat()], 1.0, None, dst.mat_mut());
}
