//! Decompression. A file's text comes in pieces that each belong to one slice of its stored bytes.
//!
//! Which slice a byte of text belongs to is settled by the formats, and not by a library's buffers:
//! a zstd block's text is spread evenly over its stored bytes, and in gzip a byte belongs to the
//! first slice whose end is far enough into the file to decode it.

use std::cell::Cell;
use std::io::{self, BufRead, ErrorKind, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use flate2::{Crc, Decompress, FlushDecompress, Status};
use zstd::stream::raw::{DParameter, Decoder as ZstdDecoder, Operation};

use super::zstd_frames::Outline;
use crate::order::{portion, portion_of};
use crate::storage::{Sequential, fatal};

/// `zstd --long=31` writes such windows. Their memory is touched only as far as the file fills it.
const MAX_ZSTD_WINDOW_LOG: u32 = 31;
const PIECE_BYTES: usize = 32 << 10;
const ZSTD_BLOCK_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None,
    Gzip,
    Zstd,
}

pub struct Sliced {
    input: Input,
    codec: Codec,
    buffer: Vec<u8>,
    /// The rest of the current piece.
    unread: Range<usize>,
    /// The damage that every further read meets.
    damage: Option<(ErrorKind, String)>,
}

struct Input {
    stored: Sequential,
    position: Arc<AtomicU64>,
    size: u64,
    slices: u64,
    /// The slice of the last piece, of the damage, or of the file's end.
    slice: Arc<AtomicU64>,
}

enum Codec {
    None,
    Gzip(Gzip),
    Zstd(Zstd),
}

impl Sliced {
    /// `stored` is at the start of its file or of a zstd frame. Also returns a cell that holds the
    /// current slice.
    pub fn open(
        stored: Sequential,
        compression: Compression,
        slices: u64,
    ) -> io::Result<(Self, Arc<AtomicU64>)> {
        let codec = match compression {
            Compression::None => Codec::None,
            Compression::Gzip => Codec::Gzip(Gzip::new()),
            Compression::Zstd => Codec::Zstd(Zstd::new()?),
        };
        let buffer =
            vec![0; if compression == Compression::Zstd { ZSTD_BLOCK_BYTES } else { PIECE_BYTES }];
        let (offset, size) = (stored.position().load(Relaxed), stored.file_size());
        let slice = Arc::new(AtomicU64::new(portion_of(offset, size, slices)));
        let input =
            Input { position: stored.position(), stored, size, slices, slice: slice.clone() };
        Ok((Self { input, codec, buffer, unread: 0..0, damage: None }, slice))
    }

    fn next_piece(&mut self) -> io::Result<Range<usize>> {
        if let Some((kind, cause)) = &self.damage {
            return Err(io::Error::new(*kind, cause.clone()));
        }
        let outcome = match &mut self.codec {
            Codec::None => {
                self.input.enter_slice();
                let count = self.input.rest_of_slice()?.read(&mut self.buffer)?;
                self.input.stored.consume(count);
                Ok(0..count)
            }
            Codec::Gzip(gzip) => {
                gzip.decode(&mut self.input, &mut self.buffer).map(|count| 0..count)
            }
            Codec::Zstd(zstd) => zstd.next_piece(&mut self.input, &mut self.buffer),
        };
        outcome.inspect_err(|cause| {
            self.damage = fatal(cause).is_none().then(|| (cause.kind(), cause.to_string()));
        })
    }
}

impl BufRead for Sliced {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread.is_empty() {
            self.unread = self.next_piece()?;
        }
        Ok(&self.buffer[self.unread.clone()])
    }

    fn consume(&mut self, count: usize) {
        self.unread.start += count;
    }
}

impl Read for Sliced {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}

impl Input {
    fn is_at_end(&self) -> bool {
        self.position.load(Relaxed) == self.size
    }

    /// Makes the slice of the next stored byte the current one.
    fn enter_slice(&mut self) {
        self.slice.store(portion_of(self.position.load(Relaxed), self.size, self.slices), Relaxed);
    }

    /// Some of the stored bytes that the current slice has left.
    fn rest_of_slice(&mut self) -> io::Result<&[u8]> {
        let end = portion(self.size, self.slice.load(Relaxed) + 1, self.slices);
        self.up_to(end.saturating_sub(self.position.load(Relaxed)))
    }

    fn up_to(&mut self, most: u64) -> io::Result<&[u8]> {
        let bytes = if most == 0 { &[] } else { self.stored.fill_buf()? };
        Ok(&bytes[..most.min(bytes.len() as u64) as usize])
    }
}

struct Zstd {
    decoder: ZstdDecoder<'static>,
    outline: Outline,
    /// The stored bytes of the last block, with its header.
    block: Range<u64>,
    /// The part of that block's text that has not been given yet.
    rest: Range<usize>,
}

impl Zstd {
    fn new() -> io::Result<Self> {
        let mut decoder = ZstdDecoder::new()?;
        decoder.set_parameter(DParameter::WindowLogMax(MAX_ZSTD_WINDOW_LOG))?;
        Ok(Self { decoder, outline: Outline::default(), block: 0..0, rest: 0..0 })
    }

    /// The part of a block's text that belongs to one slice. It is empty at the file's end.
    fn next_piece(&mut self, input: &mut Input, buffer: &mut [u8]) -> io::Result<Range<usize>> {
        while self.rest.is_empty() {
            input.enter_slice();
            if input.is_at_end() && self.outline.is_between_frames() {
                return Ok(0..0);
            }
            let start = input.position.load(Relaxed);
            self.rest = 0..self.decode_unit(input, buffer)?;
            self.block = start..input.position.load(Relaxed);
        }
        let (text, stored) = (self.rest.end as u64, self.block.end - self.block.start);
        let offset = self.block.start + self.rest.start as u64 * stored / text;
        let slice = portion_of(offset, input.size, input.slices);
        input.slice.store(slice, Relaxed);
        let slice_end = portion(input.size, slice + 1, input.slices).min(self.block.end);
        let end = ((slice_end - self.block.start) * text).div_ceil(stored) as usize;
        Ok(std::mem::replace(&mut self.rest.start, end)..end)
    }

    /// Gives the decoder the next header and what it announces, and returns the length of their text.
    fn decode_unit(&mut self, input: &mut Input, out: &mut [u8]) -> io::Result<usize> {
        let unit = self.outline.read(&mut input.stored)?;
        let (mut header, mut left, mut written) = (unit.header(), unit.content_bytes, 0);
        while !header.is_empty() || left > 0 {
            let stored = if header.is_empty() { input.up_to(left)? } else { header };
            if stored.is_empty() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            let done = self.decoder.run_on_buffers(stored, &mut out[written..])?;
            if done.bytes_read + done.bytes_written == 0 {
                return Err(invalid("a block is too large"));
            }
            written += done.bytes_written;
            if header.is_empty() {
                input.stored.consume(done.bytes_read);
                left -= done.bytes_read as u64;
            } else {
                header = &header[done.bytes_read..];
            }
        }
        Ok(written)
    }
}

/// The library's gzip reader takes in more of the file before it has given all that it can, so the
/// few bytes around each member (RFC 1952) are read here.
struct Gzip {
    /// `None` only while the inflater is handed to `SPARE_INFLATER` on drop.
    inflater: Option<Decompress>,
    next: GzipPart,
    crc: Crc,
}

enum GzipPart {
    Header,
    Text,
    Trailer,
    Damage,
}

// Each thread reuses one inflater. Its state is an aligned allocation, whose space glibc does not
// use again among small ones that live on: with a new inflater for each file, a window of 16,000
// small files took 500 MB more.
thread_local!(static SPARE_INFLATER: Cell<Option<Decompress>> = const { Cell::new(None) });

impl Gzip {
    fn new() -> Self {
        let inflater = SPARE_INFLATER.take().or_else(|| Some(Decompress::new(false)));
        Self { inflater, next: GzipPart::Header, crc: Crc::new() }
    }

    fn decode(&mut self, input: &mut Input, out: &mut [u8]) -> io::Result<usize> {
        let inflater = self.inflater.as_mut().expect("it is taken only on drop");
        loop {
            match self.next {
                GzipPart::Header => {
                    // As in gzip itself, zeros may follow a member.
                    while input.stored.fill_buf()?.first() == Some(&0) {
                        input.stored.consume(1);
                    }
                    input.enter_slice();
                    if input.is_at_end() {
                        return Ok(0);
                    }
                    skip_member_header(&mut input.stored)?;
                    inflater.reset(false);
                    (self.next, self.crc) = (GzipPart::Text, Crc::new());
                }
                GzipPart::Text => {
                    let (read, written) = (inflater.total_in(), inflater.total_out());
                    let status =
                        inflater.decompress(input.rest_of_slice()?, out, FlushDecompress::None);
                    let (read, written) = (
                        (inflater.total_in() - read) as usize,
                        (inflater.total_out() - written) as usize,
                    );
                    input.stored.consume(read);
                    self.crc.update(&out[..written]);
                    match status {
                        Ok(Status::StreamEnd) => self.next = GzipPart::Trailer,
                        Err(_) => self.next = GzipPart::Damage,
                        Ok(_) if read + written > 0 => {}
                        Ok(_) if input.is_at_end() => return Err(ErrorKind::UnexpectedEof.into()),
                        Ok(_) => input.enter_slice(),
                    }
                    if written > 0 {
                        return Ok(written);
                    }
                }
                GzipPart::Trailer => {
                    let mut trailer = [[0; 4]; 2];
                    input.stored.read_exact(trailer.as_flattened_mut())?;
                    if trailer.map(u32::from_le_bytes) != [self.crc.sum(), self.crc.amount()] {
                        return Err(invalid("its checksum does not match"));
                    }
                    self.next = GzipPart::Header;
                }
                GzipPart::Damage => return Err(invalid("corrupt deflate stream")),
            }
        }
    }
}

impl Drop for Gzip {
    fn drop(&mut self) {
        let _ = SPARE_INFLATER.try_with(|spare| spare.set(self.inflater.take()));
    }
}

fn skip_member_header(stored: &mut Sequential) -> io::Result<()> {
    const HAS_CRC: u8 = 2;
    const HAS_EXTRA: u8 = 4;
    const HAS_NAME: u8 = 8;
    const HAS_COMMENT: u8 = 16;
    let (mut fixed, mut pair) = ([0; 10], [0; 2]);
    stored.read_exact(&mut fixed)?;
    let [0x1f, 0x8b, 8, flags @ ..0x20, ..] = fixed else {
        return Err(invalid("invalid gzip header"));
    };
    if flags & HAS_EXTRA != 0 {
        stored.read_exact(&mut pair)?;
        stored.read_exact(&mut vec![0; u16::from_le_bytes(pair).into()])?;
    }
    for _ in 0..(flags & (HAS_NAME | HAS_COMMENT)).count_ones() {
        stored.skip_until(0)?;
    }
    stored.read_exact(&mut pair[..usize::from(flags & HAS_CRC)])
}

fn invalid(cause: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause)
}
