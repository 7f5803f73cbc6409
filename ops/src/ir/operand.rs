//! The matrices that a caller lends to a plan.

use smallvec::SmallVec;

use super::elem::Elem;

/// One of an operator's matrices. Where rows come from or go to all ranks, rank 0's are first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// Its name, which no other operand of the call has.
    pub name: &'static str,
    /// What a plan may do to it.
    pub access: Access,
    /// How steps use it.
    pub role: Role,
}

/// What a plan may do to an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Read it.
    Read,
    /// Write all of it once, and read what it has written.
    Write,
    /// Write all of it, each element after the last read of what it held.
    InPlace,
    /// The same for any part of it.
    Update,
    /// Write any parts of it, any number of times, and read those. The rest holds anything.
    Partial,
}

/// How steps use an operand, which decides the layouts that a device can take it in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Rows that are moved, multiplied or produced.
    Rows,
    /// A matmul's right factor.
    Weight,
    /// An epilogue's addend. All its rows may be one and the same.
    Addend,
    /// A column with a scale for each row.
    RowScales,
    /// A row with a scale for each column: an int8 weight's, or a norm's `gamma`.
    ColScales,
    /// The whole of a quantised weight's [`super::GroupScales`].
    GroupScales,
    /// A table that the call has made in the host's memory. A device takes a copy.
    HostTable,
}

impl Operand {
    /// Rows with that name.
    pub const fn rows(name: &'static str, access: Access) -> Self {
        Self { name, access, role: Role::Rows }
    }

    /// An input with that name.
    pub const fn input(name: &'static str, role: Role) -> Self {
        Self { name, access: Access::Read, role }
    }
}

/// The shape and element type of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// How many rows it has.
    pub rows: usize,
    /// How many columns it has.
    pub cols: usize,
    /// What it holds.
    pub elem: Elem,
}

impl Matrix {
    /// Its size without padding.
    pub fn size_bytes(self) -> usize {
        self.rows * self.cols * self.elem.size_bytes()
    }
}

/// The operands of one call. A step names one by its index here.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Operands(pub SmallVec<[(Operand, Matrix); 5]>);

impl Operands {
    /// The index and shape of `operand`, if the call has it.
    pub fn find(&self, operand: Operand) -> Option<(usize, Matrix)> {
        let index = self.0.iter().position(|entry| entry.0 == operand)?;
        Some((index, self.0[index].1))
    }

    /// Whether a weight is quantised, and meets floating-point rows.
    pub fn has_group_scales(&self) -> bool {
        self.0.iter().any(|entry| entry.0.role == Role::GroupScales)
    }

    /// The first weight, if the call multiplies.
    pub fn weight(&self) -> Option<Matrix> {
        self.0.iter().find(|entry| entry.0.role == Role::Weight).map(|entry| entry.1)
    }
}

impl std::ops::Index<Operand> for Operands {
    type Output = Matrix;

    fn index(&self, operand: Operand) -> &Matrix {
        &self.0[self.find(operand).expect("the call has the operand").0].1
    }
}
