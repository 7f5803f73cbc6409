//! CPU tile engines.
