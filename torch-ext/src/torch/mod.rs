//! What this crate needs of libtorch and of the interpreter. It knows no operator and no group.

pub mod ffi;
pub mod framework;
pub mod interrupt;
pub mod invocation;
pub mod python;
pub mod temporaries;
pub mod tensors;
