//! Reads a range of the ids in a flat token file.

use std::ops::Range;

use crate::error::Result;
use crate::storage::Object;

pub const CHECK_WIDTH: &str = "check format, or download or write it again";

/// Where a file's ids start, and the bytes that each takes.
#[derive(Clone, Copy)]
pub struct IdLayout {
    pub start: u64,
    pub width: u64,
}

/// Appends the ids of a range of the file's `tokens`.
pub fn append_ids<Id: From<u32>>(
    file: &Object,
    IdLayout { start, width }: IdLayout,
    tokens: Range<u64>,
    out: &mut Vec<Id>,
) -> Result<()> {
    let mut bytes = vec![0; ((tokens.end - tokens.start) * width) as usize];
    file.read_at(&mut bytes, start + tokens.start * width)?;
    let narrow = |id: &[u8; 2]| u32::from(u16::from_le_bytes(*id)).into();
    match width {
        2 => out.extend(bytes.as_chunks().0.iter().map(narrow)),
        _ => out.extend(bytes.as_chunks().0.iter().map(|id| u32::from_le_bytes(*id).into())),
    }
    Ok(())
}
