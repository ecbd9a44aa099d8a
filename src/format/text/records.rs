//! The records of every text file but a CSV file.

use super::cutter::Cutter;
use super::decode::Encoding;
use super::file::Text;
use super::sliced::Compression;
use super::{line_count, lines};
use crate::error::Result;
use crate::format::{Chunk, Decoder, Lookup, RecordPlace, Records, Slicing};
use crate::frozen::BLOCK_BYTES;
use crate::record::rules::Syntax;

/// Lines are counted this far into a file in well under a second, even from a slow disk.
const NEAR_BYTES: u64 = 64 << 20;

/// `open_at` decodes this much at first, since its caller may want only one record, and then
/// doubles it.
const FIRST_SPAN_BYTES: u64 = 1 << 10;

impl Records for Text {
    fn name(&self) -> String {
        let syntax = match self.syntax {
            Syntax::JsonLines if !self.counts_as_array => "jsonl",
            Syntax::JsonLines | Syntax::JsonArray | Syntax::JsonValues => "json",
            Syntax::Cells => "csv",
            Syntax::IdLines | Syntax::Flat => "ids",
            Syntax::Lines => "lines",
            Syntax::Paragraphs => "paragraphs",
            Syntax::Whole | Syntax::Value => "text",
        };
        let compression = match self.coding.compression {
            Compression::None => "",
            Compression::Gzip => ", gzip",
            Compression::Zstd => ", zstd",
        };
        let encoding = if self.coding.encoding == Encoding::Utf8 { "" } else { ", utf-16" };
        [syntax, compression, encoding].concat()
    }

    fn syntax(&self) -> Syntax {
        self.syntax
    }

    fn may_hold_examples(&self) -> bool {
        matches!(self.syntax, Syntax::JsonLines | Syntax::JsonArray | Syntax::JsonValues)
    }

    fn blocks(&self) -> u64 {
        match self.syntax {
            _ if self.is_plain_lines() => self.file.size().div_ceil(BLOCK_BYTES),
            Syntax::Whole => 1,
            _ => (!self.is_compressed() && self.file.size() <= BLOCK_BYTES).into(),
        }
    }

    fn block_bytes(&self) -> u64 {
        if self.syntax == Syntax::Whole { self.decoded_bytes() } else { BLOCK_BYTES }
    }

    fn read_block(&self, index: u64, chunk: &mut Chunk) -> Result<()> {
        if self.is_plain_lines() {
            (chunk.syntax, chunk.was_utf16) = (self.syntax, false);
            return lines::read(&self.file, index * BLOCK_BYTES..(index + 1) * BLOCK_BYTES, chunk);
        }
        // The file is small, or is one record. UTF-16 may grow by half as UTF-8.
        *chunk = Cutter::open(self, 0, 2 * BLOCK_BYTES)?.next_chunk()?;
        Ok(())
    }

    fn runs(&self) -> Vec<u64> {
        let is_run = !self.is_plain_lines() && self.blocks() == 0;
        is_run.then(|| self.decoded_bytes()).into_iter().collect()
    }

    fn open_run(&self, _: usize) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(Cutter::open(self, 0, BLOCK_BYTES)?))
    }

    fn open_slices(&self, slicing: &Slicing) -> Result<(u64, Box<dyn Decoder>)> {
        let cutter = Cutter::in_slices(self, slicing)?;
        Ok((cutter.slice(), Box::new(cutter)))
    }

    fn decoder_bytes(&self) -> u64 {
        self.memory_after(self.decoded_bytes())
    }

    fn open_at(&self, offset: u64) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(Cutter::open(self, offset, FIRST_SPAN_BYTES)?))
    }

    fn can_seek(&self) -> bool {
        self.coding.is_plain()
    }

    fn place(&self, offset: u64, lookup: Lookup) -> RecordPlace {
        let found = match lookup {
            _ if self.syntax == Syntax::Whole => None,
            Lookup::Known(found) => Some(found),
            Lookup::InFrame(_) => None,
            Lookup::IfNear if offset > NEAR_BYTES => None,
            _ => line_count::up_to(&self.file, self.coding, &[offset]).ok().map(|it| it[0]),
        };
        found.map_or(RecordPlace::at(self.syntax, offset), RecordPlace::from)
    }

    fn places(&self, offsets: &[u64]) -> Result<Vec<RecordPlace>> {
        Ok(line_count::up_to(&self.file, self.coding, offsets)?
            .into_iter()
            .map(From::from)
            .collect())
    }

    fn describe(&self, offset: u64, lookup: Lookup) -> Option<String> {
        Some(match (self.place(offset, lookup), lookup) {
            (RecordPlace::Whole, _) => return None,
            (place, Lookup::InFrame(frame)) => {
                format!("{place} of the text from the frame at byte {}", frame + 1)
            }
            (place @ RecordPlace::Byte(byte), _) if self.coding.is_plain() => {
                format!("{place} (`tail -c +{byte} FILE | head -n 1` shows it)")
            }
            (place @ RecordPlace::Byte(_), _) => format!("{place} of its text"),
            (place, _) => place.to_string(),
        })
    }
}
