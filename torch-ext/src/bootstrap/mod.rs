//! A rank's membership of a group before any executor: a store, a rank and a size.

mod member;
mod store;

pub use member::Member;
