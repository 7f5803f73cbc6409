//! Element types, as far as the kernels tell them apart.

use half::{bf16, f16};

/// The type of a matrix's elements.
#[derive(Copy, Clone, Debug, PartialEq, Eq, Hash)]
pub enum Elem {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// IEEE single precision.
    F32,
    /// Signed bytes, which can be copied, and multiplied by [`crate::Engine::matmul_int8`].
    I8,
    /// Opaque elements of this many bytes (1, 2, 4, 8 or 16), to copy or [`crate::fold`].
    Bytes(u8),
}

impl Elem {
    /// The size of one element.
    pub const fn size_bytes(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 2,
            Self::F32 => 4,
            Self::I8 => 1,
            Self::Bytes(size_bytes) => size_bytes as usize,
        }
    }

    /// Whether it is a floating-point type.
    pub const fn is_float(self) -> bool {
        !matches!(self, Self::I8 | Self::Bytes(_))
    }
}

/// A Rust type whose slices can be viewed as matrices.
///
/// # Safety
/// The type is `ELEM.size_bytes()` large, has no padding, and every bit pattern is valid for it.
pub unsafe trait Scalar: Copy {
    /// The matching element type.
    const ELEM: Elem;
}

macro_rules! scalars {
    ($($type:ty => $elem:expr),*) => {$(
        // SAFETY: the type is a plain number, and the assertion checks its size.
        unsafe impl Scalar for $type {
            const ELEM: Elem = $elem;
        }
        const _: () = assert!(size_of::<$type>() == $elem.size_bytes());
    )*};
}

scalars!(
    f16 => Elem::F16, bf16 => Elem::BF16, f32 => Elem::F32, i8 => Elem::I8,
    u8 => Elem::Bytes(1), u16 => Elem::Bytes(2), u32 => Elem::Bytes(4),
    u64 => Elem::Bytes(8), u128 => Elem::Bytes(16),
    i16 => Elem::Bytes(2), i32 => Elem::Bytes(4), i64 => Elem::Bytes(8), f64 => Elem::Bytes(8)
);
