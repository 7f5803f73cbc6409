//! Hands a step that does work to the kernels.

use std::ops::Mul;

use half::{bf16, f16};
use shmem_cpu::{Engine, GroupScales, Mat, MatMut, Scalar, Scales, Tile, fold};
use smallvec::SmallVec;

use super::memory::Memory;
use crate::ir::{self, Buffer, Elem, Epilogue, Reduction, Region, Step};

const UNCACHED_BYTES: usize = 2 << 20;
/// A result this large has left a core's share of the caches before anybody reads it.
const PAST_CACHE_BYTES: usize = 8 << 20;

/// # Safety
/// The step's buffers must be alive. Meanwhile nobody may write what it reads, or touch what it
/// writes.
pub unsafe fn compute(step: &Step, parts: &[Region], memory: &Memory<'_>, engine: &dyn Engine) {
    let sources: SmallVec<[_; 4]> = step.reads(parts).map(|src| memory.locate(src)).collect();
    let target = memory.locate(step.writes().expect("the step does work"));
    // SAFETY: the caller vouches for the same.
    let (mut reads, dst): (SmallVec<[_; 4]>, _) =
        unsafe { (sources.iter().map(|source| source.read()).collect(), target.write()) };
    let mut take_epilogue = |Epilogue { row_scales, col_scales, addend }| {
        [addend, col_scales, row_scales].map(|region| region.and_then(|_| reads.pop()))
    };
    match *step {
        Step::Matmul { a, scales, epilogue, .. } => {
            let [addend, cols, rows] = take_epilogue(epilogue);
            let tile = Tile { a: reads[0], b: reads[1], addend, c: dst };
            match scales {
                Some(scales) => engine.matmul_quantised(tile, kernel_scales(scales, reads[2])),
                None if a.elem == Elem::I8 => engine.matmul_int8(tile, Scales { rows, cols }),
                None => engine.matmul(tile),
            }
        }
        Step::Reduce { reduction, epilogue, dst: Region { elem, .. }, .. } => {
            let [addend, None, None] = take_epilogue(epilogue) else {
                panic!("a CPU scales in its matmul steps")
            };
            reduce(&reads, reduction, elem, addend, dst);
        }
        Step::Norm { eps, .. } => super::norm::rms_norm(reads[0], reads[1], eps, dst),
        Step::Unpack { .. } => panic!("a CPU unpacks in its matmul steps"),
        Step::Copy { dst: Region { buffer: Buffer::Operand(index), .. }, .. }
            if memory.views[index].matrix().size_bytes() >= PAST_CACHE_BYTES =>
        {
            shmem_cpu::copy_past_cache(reads[0], dst);
        }
        // A stage was last in a peer's cache, and a long run fits in none.
        Step::Copy { src, dst: to }
            if src.in_heap().or(to.in_heap()).is_some() || src.size_bytes() >= UNCACHED_BYTES =>
        {
            shmem_cpu::copy_uncached(reads[0], dst);
        }
        _ => shmem_cpu::copy(reads[0], dst),
    }
}

/// `scales` as the kernels take them, given where their values are.
pub fn kernel_scales(scales: ir::GroupScales, values: Mat<'_>) -> GroupScales<'_> {
    let ir::GroupScales { has_zeros, group_rows, first_row, .. } = scales;
    GroupScales { values, has_zeros, group_rows, first_row }
}

fn reduce(parts: &[Mat], reduction: Reduction, elem: Elem, addend: Option<Mat>, dst: MatMut) {
    let divisor = match reduction {
        Reduction::Avg => parts.len(),
        Reduction::SumOver(terms) => terms.into(),
        _ => 1,
    };
    let is_sum = matches!(reduction, Reduction::Sum | Reduction::Avg | Reduction::SumOver(_));
    macro_rules! integers {
        ($type:ty) => {
            match reduction {
                _ if is_sum => fold(parts, dst, <$type>::wrapping_add, |sum| sum),
                Reduction::Product => fold(parts, dst, <$type>::wrapping_mul, |x| x),
                Reduction::And => fold(parts, dst, |a: $type, b| a & b, |x| x),
                Reduction::Or => fold(parts, dst, |a: $type, b| a | b, |x| x),
                Reduction::Xor => fold(parts, dst, |a: $type, b| a ^ b, |x| x),
                _ => extreme::<$type>(parts, reduction, dst),
            }
        };
    }
    match elem {
        _ if is_sum && elem.is_float() => shmem_cpu::reduce(parts, divisor as f32, addend, dst),
        Elem::F64 if is_sum => fold(parts, dst, |a: f64, b| a + b, |sum| sum / divisor as f64),
        Elem::F16 => floats::<f16>(parts, reduction, dst),
        Elem::BF16 => floats::<bf16>(parts, reduction, dst),
        Elem::F32 => floats::<f32>(parts, reduction, dst),
        Elem::F64 => floats::<f64>(parts, reduction, dst),
        Elem::I8 => integers!(i8),
        Elem::I16 => integers!(i16),
        Elem::I32 => integers!(i32),
        Elem::I64 => integers!(i64),
        Elem::U8 => integers!(u8),
        Elem::U16 => integers!(u16),
        Elem::U32 => integers!(u32),
        Elem::U64 => integers!(u64),
        Elem::Bytes(_) => panic!("bytes can only be copied"),
    }
}

fn floats<T: Scalar + PartialOrd + Mul<Output = T>>(
    parts: &[Mat],
    reduction: Reduction,
    dst: MatMut,
) {
    match reduction {
        Reduction::Product => fold(parts, dst, T::mul, |x| x),
        _ => extreme::<T>(parts, reduction, dst),
    }
}

#[expect(clippy::eq_op, reason = "only a NaN differs from itself")]
fn extreme<T: Scalar + PartialOrd>(parts: &[Mat], reduction: Reduction, dst: MatMut) {
    match reduction {
        Reduction::Max => fold(parts, dst, |a: T, b| if b > a || b != b { b } else { a }, |x| x),
        _ => fold(parts, dst, |a: T, b| if b < a || b != b { b } else { a }, |x| x),
    }
}
