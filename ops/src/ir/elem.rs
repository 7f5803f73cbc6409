//! Element types.

/// What a matrix holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "these are Rust's own names for the types")]
pub enum Elem {
    F16,
    BF16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    /// Elements of this many bytes, which can only be copied.
    Bytes(u8),
}

impl Elem {
    /// The size of one element.
    pub const fn size_bytes(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::Bytes(size_bytes) => size_bytes as usize,
        }
    }

    /// How many rows of a weight one element holds: an unsigned byte is two 4-bit integers.
    pub const fn weight_rows(self) -> usize {
        if matches!(self, Self::U8) { 2 } else { 1 }
    }

    /// Whether it is one of the floating-point types that are multiplied and summed in fp32.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32)
    }
}
