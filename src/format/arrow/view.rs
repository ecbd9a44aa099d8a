//! The columns and rows of a file that are read: all, or those that a `datasets.Dataset` shows.

use std::io::Read;

use flate2::read::ZlibDecoder;

use super::messages::ArrowIndex;
use crate::format::OpenError;
use crate::job::View;

pub struct ArrowView {
    /// The columns, with their indices in the file's schema.
    pub columns: Vec<ArrowColumn>,
    /// A bit for each row, lowest first, which is set if the row is shown. `None` shows all.
    rows: Option<Vec<u8>>,
}

pub struct ArrowColumn {
    /// The name that a job knows the column by, which a view may have changed.
    pub name: String,
    pub index: usize,
}

impl ArrowView {
    pub fn of(view: Option<&View>, index: &ArrowIndex) -> Result<Self, OpenError> {
        let Some(view) = view else {
            let names = index.schema.fields().iter().map(|field| field.name().clone());
            let columns = names.zip(0..).map(|(name, index)| ArrowColumn { name, index }).collect();
            return Ok(Self { columns, rows: None });
        };
        let stale = || {
            OpenError::from(("not the file that the Dataset was loaded from", "load that again"))
        };
        let column = |(name, in_file): (&String, &String)| {
            Some(ArrowColumn { name: name.clone(), index: index.schema.index_of(in_file).ok()? })
        };
        let columns = view.columns.iter().map(column).collect::<Option<_>>().ok_or_else(stale)?;
        let rows = index.batches.last().map_or(0, |batch| batch.rows().end);
        let bits = view.rows.as_deref().map(|hex| unpack(hex, rows.div_ceil(8)).ok_or_else(stale));
        Ok(Self { columns, rows: bits.transpose()? })
    }

    pub fn has_row(&self, row: u64) -> bool {
        let is_set = |byte: &u8| byte >> (row % 8) & 1 == 1;
        self.rows.as_ref().is_none_or(|bits| bits.get((row / 8) as usize).is_some_and(is_set))
    }
}

fn unpack(hex: &str, max_bytes: u64) -> Option<Vec<u8>> {
    let byte = |at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok();
    let packed: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect::<Option<_>>()?;
    let mut bits = Vec::new();
    ZlibDecoder::new(&packed[..]).take(max_bytes + 1).read_to_end(&mut bits).ok()?;
    (bits.len() as u64 <= max_bytes).then_some(bits)
}
