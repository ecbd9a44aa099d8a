//! What a take gives.

use super::batch::Batch;
use crate::batch::{Header, Note};

/// What a reader gets.
#[expect(clippy::large_enum_variant, reason = "nearly every value is a batch")]
pub enum Next {
    /// The next batch.
    Batch(Batch),
    /// The next batch is ready, and the caller must first make it: see [`super::Reader::make_ahead`].
    Unmade,
    /// The next batch is the oldest of those that the caller has made.
    Made,
    /// The epoch is over; the next call starts another.
    EndOfEpoch,
    /// The wait ended first.
    Pending,
    /// Nothing can come until a batch is dropped.
    SlotsHeld,
}

/// A GPU batch for the caller to make tensors of, and to keep until [`Next::Made`].
pub enum ToMake {
    /// Tensors that view its device slot.
    View(Batch),
    /// Tensors of the caller's own memory. Until [`super::Reader::transfer`], the batch is not made.
    Memory {
        /// Its shape, step and counts.
        header: Header,
        /// What it needs beside its arrays.
        scratch_bytes: u64,
    },
}

/// What a slot tells the reader once the caller has its batch.
pub struct SlotNews {
    pub header: Header,
    pub note: Option<Note>,
    pub was_copied: bool,
}
