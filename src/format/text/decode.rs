//! A text file's stored bytes to UTF-8 with line feeds: decompression and transcoding.

use std::io::{self, BufRead, Read};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::sliced::{Compression, Sliced};
use crate::error::Result;
use crate::format::guard::no_memory;
use crate::record::error::{RecordError, bad};
use crate::record::parser::LONE_SURROGATE;
use crate::storage::{Object, Sequential, fatal};

pub type Decoded = Box<dyn BufRead + Send>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Utf8,
    Utf16Le,
    Utf16Be,
}

/// How a file's text is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Coding {
    pub compression: Compression,
    pub encoding: Encoding,
    /// Lines end with a carriage return alone.
    pub bare_returns: bool,
}

impl Coding {
    /// Whether offsets in the text are offsets in the file.
    pub fn is_plain(self) -> bool {
        self == Self::default()
    }

    /// The text from `offset` on, and a counter of the stored bytes that have been read for it.
    pub fn open(self, file: &Arc<Object>, offset: u64) -> Result<(Decoded, Arc<AtomicU64>)> {
        let (seek, skip) = if self.is_plain() { (offset, 0) } else { (0, offset) };
        let stored = Sequential::new(file.clone(), seek);
        let position = stored.position();
        let mut text = self.decode(stored).map_err(|cause| file.read_error(cause))?;
        io::copy(&mut text.by_ref().take(skip), &mut io::sink())
            .map_err(|cause| file.read_error(cause))?;
        Ok((text, position))
    }

    /// The text of `stored`, which is all one slice.
    pub fn decode(self, stored: Sequential) -> io::Result<Decoded> {
        match self.compression {
            Compression::None => Ok(self.recode(Box::new(stored))),
            _ => Ok(self.decode_in_slices(stored, 1)?.0),
        }
    }

    /// The text of `stored`, and a cell that holds the slice of its latest piece.
    pub fn decode_in_slices(
        self,
        stored: Sequential,
        slices: u64,
    ) -> io::Result<(Decoded, Arc<AtomicU64>)> {
        let (text, slice) = Sliced::open(stored, self.compression, slices)?;
        Ok((self.recode(Box::new(text)), slice))
    }

    fn recode(self, input: Decoded) -> Decoded {
        if self.encoding == Encoding::Utf8 && !self.bare_returns {
            return input;
        }
        let (pending, output) = (Vec::new(), Vec::new());
        Box::new(Recoder { coding: self, input, pending, output, consumed: 0, after_return: false })
    }

    /// Why the rest of the file cannot be decoded: a bad record, unless the machine is at fault.
    pub fn damage(self, file: &Object, cause: &io::Error) -> Result<RecordError> {
        if let Some(error) = fatal(cause) {
            return Err(error);
        }
        if cause.kind() == io::ErrorKind::OutOfMemory {
            return Err(no_memory(file));
        }
        let kind = if self.compression == Compression::Gzip { "gzip" } else { "zstd" };
        Ok(match cause.kind() {
            io::ErrorKind::UnexpectedEof => bad!("the {kind} archive is cut off here"),
            _ => bad!("the {kind} archive is damaged, and unreadable from here on ({cause})"),
        })
    }
}

/// UTF-16 to UTF-8, and bare carriage returns to line feeds.
struct Recoder {
    coding: Coding,
    input: Decoded,
    /// Input that is not yet a whole character.
    pending: Vec<u8>,
    output: Vec<u8>,
    consumed: usize,
    after_return: bool,
}

impl Recoder {
    fn transcode(&mut self, at_end: bool) {
        let unit = match self.coding.encoding {
            Encoding::Utf8 => return self.output.append(&mut self.pending),
            Encoding::Utf16Le => u16::from_le_bytes,
            Encoding::Utf16Be => u16::from_be_bytes,
        };
        let mut pairs = self.pending.as_chunks::<2>().0;
        if let [before @ .., last] = pairs
            && !at_end
            && (0xd800..0xdc00).contains(&unit(*last))
        {
            pairs = before;
        }
        for character in char::decode_utf16(pairs.iter().map(|&pair| unit(pair))) {
            match character {
                Ok(character) => self.output.extend(character.encode_utf8(&mut [0; 4]).bytes()),
                Err(_) => self.output.extend(LONE_SURROGATE),
            }
        }
        self.pending.drain(..2 * pairs.len());
        if at_end && self.pending.pop().is_some() {
            // The text ends with half a character. A stray continuation byte makes its record a bad one.
            self.output.push(0x80);
        }
    }

    fn end_lines_with_feeds(&mut self) {
        self.output.retain_mut(|byte| {
            let completes_a_pair = self.after_return && *byte == b'\n';
            self.after_return = *byte == b'\r';
            if self.after_return {
                *byte = b'\n';
            }
            !completes_a_pair
        });
    }
}

impl BufRead for Recoder {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.consumed == self.output.len() {
            let input = self.input.fill_buf()?;
            let count = input.len();
            if count == 0 && self.pending.is_empty() {
                break;
            }
            self.pending.extend_from_slice(input);
            self.input.consume(count);
            self.output.clear();
            self.consumed = 0;
            self.transcode(count == 0);
            if self.coding.bare_returns {
                self.end_lines_with_feeds();
            }
        }
        Ok(&self.output[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
    }
}

impl Read for Recoder {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn recoded(coding: Coding, bytes: Vec<u8>, piece: usize) -> Vec<u8> {
        let input = Box::new(io::BufReader::with_capacity(piece, io::Cursor::new(bytes)));
        let mut text = Vec::new();
        coding.recode(input).read_to_end(&mut text).unwrap();
        text
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn utf16_in_pieces_of_any_size_is_read_as_the_standard_library_reads_it(
            units in prop::collection::vec(prop_oneof![any::<u16>(), 0xd800..0xe000u16], 0..40),
            piece in 1..9usize,
        ) {
            let coding = Coding { encoding: Encoding::Utf16Be, ..Coding::default() };
            let bytes = units.iter().flat_map(|unit| unit.to_be_bytes()).collect();
            let text = String::from_utf8_lossy(&recoded(coding, bytes, piece)).into_owned();
            let expected = char::decode_utf16(units)
                .map(|character| character.map_or("\u{fffd}".repeat(3), String::from));
            prop_assert_eq!(text, expected.collect::<String>());
        }

        #[test]
        fn every_kind_of_line_end_becomes_one_line_feed(text in "[a\r\n]{0,20}", piece in 1..5usize) {
            let coding = Coding { bare_returns: true, ..Coding::default() };
            let expected = text.replace("\r\n", "\n").replace('\r', "\n");
            prop_assert_eq!(recoded(coding, text.into_bytes(), piece), expected.into_bytes());
        }
    }
}
