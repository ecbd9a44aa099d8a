//! The core of batchring. Its interfaces are the executable, the C header and the Python package;
//! this crate's own API is private to them.
//!
//! docs/internals/architecture.md follows a token through the modules.

// The client alone uses one side of the ring and of the settings. The linker drops the other, so
// only what needs the daemon's modules or crates is marked with the feature.
#![cfg_attr(not(feature = "daemon"), allow(dead_code, unused_imports))]

pub mod client;

mod batch;
mod error;
mod frozen;
mod gpu;
mod job;
mod ledger;
mod machine;
mod protocol;
mod ring;
mod state;
mod sync;
mod text;

#[cfg(feature = "daemon")]
mod blocks;
#[cfg(feature = "daemon")]
mod catalog;
#[cfg(feature = "daemon")]
pub mod cli;
#[cfg(feature = "daemon")]
pub mod compat;
#[cfg(feature = "daemon")]
mod cpu;
#[cfg(feature = "daemon")]
mod daemon;
#[cfg(feature = "daemon")]
mod format;
#[cfg(feature = "daemon")]
mod order;
#[cfg(feature = "daemon")]
mod pack;
#[cfg(feature = "daemon")]
mod record;
#[cfg(feature = "daemon")]
mod storage;
#[cfg(feature = "daemon")]
mod stream;
#[cfg(feature = "daemon")]
mod tokenize;
#[cfg(feature = "daemon")]
mod transform;

#[cfg(all(feature = "daemon", any(test, fuzzing)))]
pub mod fuzz;
#[cfg(test)]
mod testing;
