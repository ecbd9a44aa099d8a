//! The outline of a zstd file (RFC 8878): where its frames and blocks lie, without decoding them.

use std::io::{self, ErrorKind, Read};

use crate::error::Result;
use crate::storage::Object;

const MAGIC: u32 = 0xfd2f_b528;
const SKIPPABLE_MAGIC: u32 = 0x184d_2a50;
const MAX_HEADER_BYTES: usize = 18;

/// A block with more stored bytes than this cannot be empty.
const EMPTY_BLOCK_BYTES: u64 = 8;

/// A frame longer than this is most likely the whole file, so the search for later frames ends
/// there.
const LONGEST_FRAME_BYTES: u64 = 32 << 20;

/// Follows the headers of a file from the start of a frame.
#[derive(Default)]
pub struct Outline {
    next: FramePart,
    has_checksum: bool,
}

#[derive(Default)]
enum FramePart {
    #[default]
    Frame,
    Block,
    Checksum,
}

/// A header, and what it announces.
pub struct Unit {
    pub kind: UnitKind,
    header: [u8; MAX_HEADER_BYTES],
    header_bytes: usize,
    /// The bytes between the header and the next one.
    pub content_bytes: u64,
}

#[derive(PartialEq, Eq)]
pub enum UnitKind {
    /// A frame's header, with the size of the window that decoding the frame needs.
    Frame(u64),
    Block,
    /// A skippable frame or a checksum, neither of which gives text.
    Other,
}

impl Outline {
    pub fn is_between_frames(&self) -> bool {
        matches!(self.next, FramePart::Frame)
    }

    /// Reads the next header. The caller passes over its content.
    pub fn read(&mut self, input: &mut impl Read) -> io::Result<Unit> {
        let mut unit =
            Unit { kind: UnitKind::Other, header: [0; _], header_bytes: 0, content_bytes: 0 };
        match std::mem::take(&mut self.next) {
            FramePart::Checksum => unit.content_bytes = 4,
            FramePart::Block => {
                let header = unit.read_number(input, 3)?;
                let (is_last, is_one_byte_repeated) = (header & 1 == 1, header >> 1 & 3 == 1);
                (unit.kind, unit.content_bytes) =
                    (UnitKind::Block, if is_one_byte_repeated { 1 } else { header >> 3 });
                self.next = match is_last {
                    false => FramePart::Block,
                    true if self.has_checksum => FramePart::Checksum,
                    true => FramePart::Frame,
                };
            }
            FramePart::Frame => match unit.read_number(input, 4)? as u32 {
                MAGIC => unit.kind = UnitKind::Frame(self.read_frame_header(&mut unit, input)?),
                magic if magic & !0xf == SKIPPABLE_MAGIC => {
                    unit.content_bytes = unit.read_number(input, 4)?;
                }
                _ => return Err(io::Error::new(ErrorKind::InvalidData, "no frame starts here")),
            },
        }
        Ok(unit)
    }

    /// Returns the size of the window, or of the text if that is less.
    fn read_frame_header(&mut self, unit: &mut Unit, input: &mut impl Read) -> io::Result<u64> {
        let flags = unit.read_number(input, 1)? as usize;
        let is_one_segment = flags & 0x20 != 0;
        (self.has_checksum, self.next) = (flags & 4 != 0, FramePart::Block);
        let window = unit.read_number(input, usize::from(!is_one_segment))?;
        let window = (8 + (window & 7)) << (7 + (window >> 3));
        unit.read_number(input, [0, 1, 2, 4][flags & 3])?;
        let size_bytes = [usize::from(is_one_segment), 2, 4, 8][flags >> 6];
        let size = unit.read_number(input, size_bytes)?;
        Ok(match size_bytes {
            0 => window,
            _ if is_one_segment => size,
            _ => size.min(window),
        })
    }
}

impl Unit {
    pub fn header(&self) -> &[u8] {
        &self.header[..self.header_bytes]
    }

    fn read_number(&mut self, input: &mut impl Read, bytes: usize) -> io::Result<u64> {
        let field = &mut self.header[self.header_bytes..][..bytes];
        input.read_exact(field)?;
        self.header_bytes += bytes;
        Ok(field.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }
}

/// The window of the first frame in a file's first bytes, or 0 if they have none.
pub fn first_window(mut start: &[u8]) -> u64 {
    let mut outline = Outline::default();
    while let Ok(unit) = outline.read(&mut start) {
        if let UnitKind::Frame(window) = unit.kind {
            return window;
        }
        start = start.get(unit.content_bytes as usize..).unwrap_or_default();
    }
    0
}

/// The offset of the last frame with text in a block that starts before `limit`, or 0.
pub fn last_frame_before(file: &Object, limit: u64) -> Result<u64> {
    let (handle, mut outline) = (file.open()?, Outline::default());
    let (mut offset, mut frame, mut found) = (0, 0, 0);
    while offset < limit && offset - frame < LONGEST_FRAME_BYTES {
        let header = &mut [0; MAX_HEADER_BYTES]
            [..(file.size() - offset).min(MAX_HEADER_BYTES as u64) as usize];
        if let Err(cause) = handle.read_at(header, offset) {
            return file.check_unchanged(&*handle).and(Err(file.read_error(cause)));
        }
        // The decoder will meet the damage, and report it.
        let Ok(unit) = outline.read(&mut &*header) else { break };
        match unit.kind {
            UnitKind::Frame(_) => frame = offset,
            UnitKind::Block if unit.content_bytes > EMPTY_BLOCK_BYTES => found = frame,
            _ => {}
        }
        offset += unit.header_bytes as u64 + unit.content_bytes;
    }
    file.check_unchanged(&*handle).map(|()| found)
}
