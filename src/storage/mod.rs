//! Bytes at a location.

pub mod file;
pub mod mapped;
