//! The files of ours that give a prepared document its id, and the way back to its raw record.
//!
//! Beside a `.bin`, the header is followed by an entry for each document. An entry names its raw
//! file by an index into the folder's list.

use std::path::Path;

use crate::error::{Result, error};
use crate::format::{LineAndColumn, RecordPlace};
use crate::record::DocumentId;
use crate::storage::Storage;

pub const EXTENSION: &str = "origins";
/// The folder's list of raw files, in JSON. Its name keeps it from being taken for data.
pub const LIST_NAME: &str = "batchring.origins";

/// Its last byte is a version.
pub const HEADER: &[u8; 16] = b"batchring-from\0\x01";
const ENTRY_BYTES: usize = 24;
/// A place's number has the low bits of its word, and its unit the rest.
const NUMBER_BITS: u32 = 56;

#[derive(Clone, Copy)]
pub struct OriginEntry {
    pub id: DocumentId,
    pub file: u32,
    pub place: RecordPlace,
}

/// The size of a file of `documents`. A file of none has no header either.
pub fn file_bytes(documents: u64) -> u64 {
    if documents > 0 { HEADER.len() as u64 + documents * ENTRY_BYTES as u64 } else { 0 }
}

impl OriginEntry {
    pub fn encode(self) -> [u8; ENTRY_BYTES] {
        let (unit, number, column) = match self.place {
            RecordPlace::Whole => (0, 0, 0),
            RecordPlace::Line(line) => (1, line, 0),
            RecordPlace::Column(LineAndColumn { line, column }) => (1, line, column),
            RecordPlace::Byte(byte) => (2, byte, 0),
            RecordPlace::Row(row) => (3, row, 0),
            RecordPlace::Token(token) => (4, token, 0),
            RecordPlace::Document(document) => (5, document, 0),
        };
        let last = u64::from(self.file) | column.min(u32::MAX.into()) << 32;
        bytemuck::cast([self.id.value(), unit << NUMBER_BITS | number, last].map(u64::to_le_bytes))
    }

    /// The entry of a document among a file's `bytes`, unless it is damaged.
    pub fn read(bytes: &[u8], document: u64) -> Option<Self> {
        let entry = bytes[HEADER.len()..].as_chunks::<ENTRY_BYTES>().0[document as usize];
        let [id, word, last] = bytemuck::cast::<_, [[u8; 8]; 3]>(entry).map(u64::from_le_bytes);
        let number = word % (1 << NUMBER_BITS);
        let place = match word >> NUMBER_BITS {
            0 => RecordPlace::Whole,
            1 => LineAndColumn { line: number, column: last >> 32 }.into(),
            2 => RecordPlace::Byte(number),
            3 => RecordPlace::Row(number),
            4 => RecordPlace::Token(number),
            5 => RecordPlace::Document(number),
            _ => return None,
        };
        Some(Self { id: DocumentId::new(id)?, file: last as u32, place })
    }
}

/// The raw files that `folder` was prepared from. A folder of 0.1 or 0.2 lists none.
pub fn raw_files(storage: &Storage, folder: &Path) -> Result<Vec<String>> {
    let Some(file) = storage.find(folder.join(LIST_NAME))? else { return Ok(Vec::new()) };
    let mut bytes = vec![0; file.size() as usize];
    file.read_at(&mut bytes, 0)?;
    serde_json::from_slice(&bytes).map_err(|cause| {
        error!(Data, "{} is damaged ({cause}): copy or prepare it again", file.path.display())
    })
}
