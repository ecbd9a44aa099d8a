//! A text file whose coding and syntax are known.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::decode::{Coding, Decoded, Encoding};
use super::sliced::Compression;
use crate::error::Result;
use crate::frozen::USUAL_COMPRESSION;
use crate::record::rules::Syntax;
use crate::storage::{Object, Sequential};

/// The memory of a decoder's buffers and tables, beside any zstd window.
const DECODER_BUFFER_BYTES: u64 = 768 << 10;

#[derive(Clone)]
pub struct Text {
    pub file: Arc<Object>,
    pub coding: Coding,
    pub syntax: Syntax,
    /// The size of the zstd window: how much of the text behind it a decoder keeps.
    pub window_bytes: u64,
    /// Whether the file is named and divided as a JSON array, as stream version 1 does with lines
    /// that are lists of messages.
    pub counts_as_array: bool,
}

impl Text {
    /// Whether the records are lines that can be found from any offset of the file.
    pub fn is_plain_lines(&self) -> bool {
        matches!(self.syntax, Syntax::JsonLines | Syntax::IdLines | Syntax::Lines)
            && self.coding.is_plain()
            && !self.counts_as_array
    }

    pub fn is_utf16(&self) -> bool {
        self.coding.encoding != Encoding::Utf8
    }

    /// The text from the stored byte `start` on, and a cell that holds the slice of its latest
    /// piece.
    pub fn open_sliced(&self, slices: u64, start: u64) -> Result<(Decoded, Arc<AtomicU64>)> {
        let stored = Sequential::new(self.file.clone(), start).reading_ahead();
        self.coding.decode_in_slices(stored, slices).map_err(|cause| self.file.read_error(cause))
    }

    pub fn is_compressed(&self) -> bool {
        self.coding.compression != Compression::None
    }

    /// The memory that a decoder holds once it has given this much text. A zstd window is touched
    /// only as it fills.
    pub fn memory_after(&self, text_bytes: u64) -> u64 {
        self.window_bytes.min(text_bytes) + DECODER_BUFFER_BYTES
    }

    /// The size of the text, which for a compressed file is a guess.
    pub fn decoded_bytes(&self) -> u64 {
        self.file.size() * if self.is_compressed() { USUAL_COMPRESSION } else { 1 }
    }
}
