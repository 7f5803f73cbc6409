//! torch's element types.

use std::fmt;

use crate::ir::Elem;

/// An element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DType {
    /// Its name in torch.
    pub name: &'static str,
    /// Its `c10::ScalarType`, which is part of torch's file format and so never changes.
    pub code: i32,
    /// How plans treat it.
    pub elem: Elem,
}

impl DType {
    /// IEEE half precision.
    pub const F16: Self = Self::new("float16", 5, Elem::F16);
    /// Brain floating point.
    pub const BF16: Self = Self::new("bfloat16", 15, Elem::BF16);
    /// IEEE single precision.
    pub const F32: Self = Self::new("float32", 6, Elem::F32);
    /// Quantised factors.
    pub const I8: Self = Self::new("int8", 1, Elem::I8);
    /// Tables of rows and experts.
    pub const I32: Self = Self::new("int32", 3, Elem::I32);
    /// Counts, as torch has them.
    pub const I64: Self = Self::new("int64", 4, Elem::I64);

    /// Every type but the quantised and bit-packed ones.
    pub const ALL: [Self; 22] = [
        Self::BF16,
        Self::F16,
        Self::F32,
        Self::I8,
        Self::new("uint8", 0, Elem::U8),
        Self::new("int16", 2, Elem::I16),
        Self::I32,
        Self::I64,
        Self::new("float64", 7, Elem::F64),
        Self::new("complex32", 8, Elem::Bytes(4)),
        Self::new("complex64", 9, Elem::Bytes(8)),
        Self::new("complex128", 10, Elem::Bytes(16)),
        Self::new("bool", 11, Elem::Bytes(1)),
        Self::new("float8_e5m2", 23, Elem::Bytes(1)),
        Self::new("float8_e4m3fn", 24, Elem::Bytes(1)),
        Self::new("float8_e5m2fnuz", 25, Elem::Bytes(1)),
        Self::new("float8_e4m3fnuz", 26, Elem::Bytes(1)),
        Self::new("uint16", 27, Elem::U16),
        Self::new("uint32", 28, Elem::U32),
        Self::new("uint64", 29, Elem::U64),
        Self::new("float8_e8m0fnu", 44, Elem::Bytes(1)),
        Self::new("float4_e2m1fn_x2", 45, Elem::Bytes(1)),
    ];

    const fn new(name: &'static str, code: i32, elem: Elem) -> Self {
        Self { name, code, elem }
    }

    /// The type that torch calls `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|dtype| dtype.name == name).copied()
    }

    /// Whether it is float16, bfloat16 or float32.
    pub fn is_float(self) -> bool {
        self.elem.is_float()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
