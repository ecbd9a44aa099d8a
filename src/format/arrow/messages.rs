//! Finds the messages of an Arrow file or stream, and has the library decode them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::convert::try_fb_to_schema;
use arrow_ipc::reader::{read_dictionary, read_footer_length, read_record_batch};
use arrow_ipc::{MessageHeader, root_as_footer};
use arrow_schema::SchemaRef;

use super::header::{ArrowHeader, CONTINUATION, USUAL_HEADER_BYTES, cut_off, damage, read};
use super::remote::ArrowHeaders;
use crate::error::Result;
use crate::format::guard::{Fault, guarded};
use crate::storage::Object;

pub const FILE_SIGNATURE: &[u8] = b"ARROW1";

pub struct ArrowIndex {
    pub schema: SchemaRef,
    /// The batches that have rows.
    pub batches: Vec<ArrowBatch>,
    /// The offsets of the dictionary messages.
    dictionaries: Vec<u64>,
    is_stream: bool,
}

#[derive(Clone, Copy)]
pub struct ArrowBatch {
    pub offset: u64,
    pub bytes: u64,
    pub first_row: u64,
    rows: u64,
}

impl ArrowBatch {
    pub fn rows(&self) -> Range<u64> {
        self.first_row..self.first_row + self.rows
    }
}

impl ArrowIndex {
    pub fn read(file: &Object, is_stream: bool) -> Result<Self, Fault> {
        let (schema, offsets) = if is_stream { start_of_stream(file)? } else { footer(file)? };
        let mut index = Self { schema, batches: vec![], dictionaries: vec![], is_stream };
        let mut headers = ArrowHeaders::new(file, if is_stream { &[] } else { &offsets });
        let (mut offsets, mut rows) = (offsets.iter().copied(), 0u64);
        let mut next = offsets.next();
        while let Some(offset) = next {
            let Some(header) = headers.take(offset)? else {
                // Zeros in place of a header read as the end, and the rows after it would be lost.
                if is_stream && is_end_of_file(file, offset)? {
                    break;
                }
                return Err(damage("it has an end mark before its end"));
            };
            let (message, end) = (header.message()?, header.end(file)?);
            match message.header_as_record_batch().map(|batch| u32::try_from(batch.length())) {
                Some(Ok(0)) => {}
                Some(Ok(count)) => {
                    let (first_row, bytes) = (rows, end - offset);
                    index.batches.push(ArrowBatch { offset, bytes, first_row, rows: count.into() });
                    rows += u64::from(count);
                    headers.expect_more_like(&header, offset..end)?;
                }
                None if message.header_type() == MessageHeader::DictionaryBatch => {
                    index.dictionaries.push(offset);
                }
                _ => return Err(damage("a message is not a batch of rows")),
            }
            next = if is_stream { Some(end) } else { offsets.next() };
        }
        Ok(index)
    }

    /// Decodes some `columns` of a batch. A stream may replace its dictionaries as it goes, so only
    /// those before the batch count there.
    pub fn decode(
        &self,
        file: &Object,
        batch: ArrowBatch,
        columns: &[usize],
    ) -> Result<RecordBatch, Fault> {
        let mut dictionaries = HashMap::new();
        for &offset in self.dictionaries.iter().filter(|&&it| !self.is_stream || it < batch.offset)
        {
            let header = ArrowHeader::read(file, offset)?.ok_or_else(changed)?;
            let message = header.message()?;
            let words = message.header_as_dictionary_batch().ok_or_else(changed)?;
            let (body, by_id) = (header.body(file, words.data())?, &mut dictionaries);
            guarded(file, || {
                read_dictionary(&body, words, &self.schema, by_id, &message.version())
            })?;
        }
        let header = ArrowHeader::read(file, batch.offset)?.ok_or_else(changed)?;
        let message = header.message()?;
        let rows = message.header_as_record_batch().ok_or_else(changed)?;
        let (body, schema) = (header.body(file, Some(rows))?, self.schema.clone());
        let (by_id, version) = (&dictionaries, message.version());
        guarded(file, || read_record_batch(&body, rows, schema, by_id, Some(columns), &version))
    }
}

/// A stream's schema, and the offset of the message after it.
fn start_of_stream(file: &Object) -> Result<(SchemaRef, Vec<u64>), Fault> {
    let header = ArrowHeader::read(file, 0)?.ok_or_else(|| damage("it has no schema"))?;
    Ok((schema(file, header.message()?.header_as_schema())?, vec![header.end(file)?]))
}

/// Whether the end mark at `offset` has nothing after it but padding.
fn is_end_of_file(file: &Object, offset: u64) -> Result<bool, Fault> {
    let rest = read(file, offset, (file.size() - offset).min(USUAL_HEADER_BYTES))?;
    // The mark of old writers is four zeros, so padding after it could not be told from damage.
    Ok(match rest.strip_prefix(CONTINUATION) {
        Some(rest) => rest.iter().all(|&byte| byte == 0),
        None => rest.len() <= 4,
    })
}

/// A file's schema, and the offsets of all its messages.
fn footer(file: &Object) -> Result<(SchemaRef, Vec<u64>), Fault> {
    let end = file.size().checked_sub(10).ok_or_else(cut_off)?;
    let tail = read(file, end, 10)?.try_into().expect("ten were read");
    let len = guarded(file, || read_footer_length(tail))? as u64;
    let bytes = read(file, end.checked_sub(len).ok_or_else(cut_off)?, len)?;
    let footer = root_as_footer(&bytes).map_err(|_| damage("its footer is inconsistent"))?;
    let blocks = [footer.dictionaries(), footer.recordBatches()].into_iter().flatten().flatten();
    let offsets: Vec<_> = blocks.map(|block| block.offset() as u64).collect();
    let batches = &offsets[footer.dictionaries().map_or(0, |blocks| blocks.len())..];
    if !batches.is_sorted() {
        return Err(damage("its footer lists the batches out of order"));
    }
    Ok((schema(file, footer.schema())?, offsets))
}

fn schema(file: &Object, encoded: Option<arrow_ipc::Schema>) -> Result<SchemaRef, Fault> {
    let encoded = encoded.ok_or_else(|| damage("it has no schema"))?;
    if !encoded.endianness().equals_to_target_endianness() {
        return Err(damage("it is big-endian"));
    }
    guarded(file, || try_fb_to_schema(encoded)).map(Arc::new)
}

fn changed() -> Fault {
    damage("the file has changed since it was opened")
}
