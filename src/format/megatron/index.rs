//! The layout of Megatron's `.idx`, for reading and for writing; docs/internals/stored-formats.md
//! gives it.
//!
//! Opening checks the header and the ends, in constant time. Each document's entries are checked
//! when it is drawn.

use std::io::{self, Write};

use crate::cpu::vectorised;
use crate::format::Extent;
use crate::record::RecordError;
use crate::text::is_git_lfs_pointer;

const MAGIC: &[u8; 9] = b"MMIDIDX\0\0";
const INDEX_VERSION: u64 = 1;
const HEADER_BYTES: usize = 34;

/// Why a whole index cannot be used.
#[derive(Debug)]
pub struct BadIndex(pub String);

/// How a token is stored. The numbers are Megatron's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenType {
    U8 = 1,
    I8 = 2,
    I16 = 3,
    I32 = 4,
    I64 = 5,
    U16 = 8,
}

impl TokenType {
    const ALL: [Self; 6] = [Self::U8, Self::I8, Self::I16, Self::I32, Self::I64, Self::U16];

    pub fn bytes(self) -> u64 {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// Replaces `out` by the ids as they are stored. Only these two types are written.
    pub fn narrow(self, ids: &[u32], out: &mut Vec<u8>) {
        out.clear();
        match self {
            Self::U16 => out.extend(ids.iter().flat_map(|&id| (id as u16).to_le_bytes())),
            Self::I32 => out.extend(ids.iter().flat_map(|id| id.to_le_bytes())),
            _ => unreachable!("{self:?} is only read"),
        }
    }

    /// Appends stored ids. A negative or oversized value becomes 2^31 or more, which no vocabulary has.
    pub fn widen(self, bytes: &[u8], out: &mut Vec<u32>) {
        fn each<const N: usize>(bytes: &[u8], out: &mut Vec<u32>, id: impl Fn([u8; N]) -> u32) {
            vectorised(
                #[inline(always)]
                |_| out.extend(bytes.as_chunks().0.iter().map(|&token| id(token))),
            );
        }
        match self {
            Self::U8 => each(bytes, out, |token| u8::from_le_bytes(token).into()),
            Self::I8 => each(bytes, out, |token| i8::from_le_bytes(token) as u32),
            Self::I16 => each(bytes, out, |token| i16::from_le_bytes(token) as u32),
            Self::U16 => each(bytes, out, |token| u16::from_le_bytes(token).into()),
            Self::I32 => each(bytes, out, u32::from_le_bytes),
            Self::I64 => each(bytes, out, |token| {
                u32::try_from(i64::from_le_bytes(token)).unwrap_or(u32::MAX)
            }),
        }
    }
}

#[derive(Clone, Copy)]
pub struct IndexHeader {
    pub token_type: TokenType,
    pub sequences: usize,
    pub documents: usize,
    /// GPT-NeoX's merged indexes list no documents. Each sequence is then one.
    lists_documents: bool,
    bin_bytes: u64,
}

impl IndexHeader {
    pub fn read(bytes: &[u8], bin_bytes: u64) -> Result<Self, BadIndex> {
        if !bytes.starts_with(MAGIC) {
            return Err(BadIndex(match is_git_lfs_pointer(bytes) {
                true => "it is a Git LFS pointer, and `git lfs pull` fetches the data".into(),
                false => "it does not start as a Megatron index does".into(),
            }));
        }
        if bytes.len() < HEADER_BYTES {
            return Err(BadIndex("it is cut off".into()));
        }
        let [version, sequences, boundaries] = [9, 18, 26].map(|at| number(bytes, at));
        if version != INDEX_VERSION {
            return Err(BadIndex(format!(
                "it has version {version}, and only {INDEX_VERSION} is read"
            )));
        }
        let Some(&token_type) = TokenType::ALL.iter().find(|&&kind| kind as u8 == bytes[17]) else {
            return Err(BadIndex(format!("its token type, {}, is not one of integers", bytes[17])));
        };
        let expected =
            HEADER_BYTES as u128 + 12 * u128::from(sequences) + 8 * u128::from(boundaries);
        // A multimodal index ends with one more byte for each sequence.
        let sizes = [expected, expected + u128::from(sequences)];
        if boundaries == 0 || !sizes.contains(&(bytes.len() as u128)) {
            return Err(BadIndex(format!(
                "it has {} bytes, and its header asks for {expected}",
                bytes.len()
            )));
        }
        let (sequences, lists_documents) = (sequences as usize, boundaries > 1);
        let documents = if lists_documents { boundaries as usize - 1 } else { sequences };
        let header = Self { token_type, sequences, documents, lists_documents, bin_bytes };
        if (header.boundary(bytes, 0), header.boundary(bytes, documents)) != (0, sequences as u64) {
            return Err(BadIndex(format!("its documents do not cover its {sequences} sequences")));
        }
        let end = sequences.checked_sub(1).map_or(0, |last| header.end(bytes, last));
        if header.start(bytes, 0) != 0 || end != bin_bytes {
            return Err(BadIndex(format!(
                "it describes {end} bytes of tokens, and the .bin has {bin_bytes}"
            )));
        }
        Ok(header)
    }

    /// The first sequence of a document.
    pub fn boundary(&self, bytes: &[u8], document: usize) -> u64 {
        match self.lists_documents {
            true => number(bytes, HEADER_BYTES + 12 * self.sequences + 8 * document),
            false => document as u64,
        }
    }

    /// The offset of a sequence in the `.bin`; of the one past the last, the file's size.
    fn start(&self, bytes: &[u8], sequence: usize) -> u64 {
        if sequence == self.sequences {
            return self.bin_bytes;
        }
        number(bytes, HEADER_BYTES + 4 * self.sequences + 8 * sequence)
    }

    pub fn end(&self, bytes: &[u8], sequence: usize) -> u64 {
        // A negative length reads as a huge one. The table of offsets follows, so 8 bytes are there.
        let len = u64::from(number(bytes, HEADER_BYTES + 4 * sequence) as u32);
        self.start(bytes, sequence).saturating_add(len * self.token_type.bytes())
    }

    pub fn extent(&self, bytes: &[u8], document: usize) -> Result<Extent, RecordError> {
        // The neighbours are checked too, so that one wrong entry cannot deliver a sequence twice.
        let around =
            [document.max(1) - 1, document, document + 1, self.documents.min(document + 2)];
        let boundaries @ [_, first, last, _] = around.map(|at| self.boundary(bytes, at));
        if !boundaries.is_sorted() || last > self.sequences as u64 {
            return Err("the documents' first sequences are out of order here".into());
        }
        let (first, last, width) = (first as usize, last as usize, self.token_type.bytes());
        let (start, end) = (self.start(bytes, first), self.start(bytes, last));
        let adjoin = (first..last).all(|at| self.end(bytes, at) == self.start(bytes, at + 1));
        if !adjoin || start > end || end > self.bin_bytes || start & (width - 1) != 0 {
            return Err("this document's length and offset disagree".into());
        }
        let shift = width.trailing_zeros();
        match i32::try_from((end - start) >> shift) {
            Ok(len) => Ok(Extent { first_token: start >> shift, len: len as u32 }),
            Err(_) => Err("this document has 2^31 tokens or more".into()),
        }
    }
}

/// Writes the index of `count` documents of one sequence each. It goes through `lengths` twice.
pub fn write_index<L: Iterator<Item = io::Result<u32>>>(
    out: &mut impl Write,
    token_type: TokenType,
    count: u64,
    lengths: impl Fn() -> io::Result<L>,
) -> io::Result<()> {
    let [version, sequences, boundaries] = [INDEX_VERSION, count, count + 1].map(u64::to_le_bytes);
    out.write_all(&[&MAGIC[..], &version, &[token_type as u8], &sequences, &boundaries].concat())?;
    lengths()?.try_for_each(|len| out.write_all(&len?.to_le_bytes()))?;
    lengths()?.try_fold(0, |offset: u64, len| {
        out.write_all(&offset.to_le_bytes())?;
        len.map(|len| offset + u64::from(len) * token_type.bytes())
    })?;
    (0..=count).try_for_each(|sequence| out.write_all(&sequence.to_le_bytes()))
}

fn number(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("the size was checked"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn index(lengths: &[u32]) -> Vec<u8> {
        let (mut bytes, each) = (Vec::new(), || Ok(lengths.iter().copied().map(Ok)));
        write_index(&mut bytes, TokenType::U16, lengths.len() as u64, each).unwrap();
        bytes
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_changed_byte_never_gives_a_token_twice_or_from_outside(
            lengths in prop::collection::vec(0..5u32, 1..6),
            at: prop::sample::Index,
            byte in prop_oneof![0..12u8, any::<u8>()],
        ) {
            let (mut bytes, bin_bytes) = (index(&lengths), 2 * u64::from(lengths.iter().sum::<u32>()));
            let header = IndexHeader::read(&bytes, bin_bytes).unwrap();
            let found = (0..lengths.len()).map(|document| header.extent(&bytes, document).unwrap().len);
            prop_assert_eq!(found.collect::<Vec<_>>(), lengths);

            *at.get_mut(&mut bytes) = byte;
            let Ok(header) = IndexHeader::read(&bytes, bin_bytes) else { return Ok(()) };
            let mut done = 0;
            for extent in (0..header.documents).flat_map(|document| header.extent(&bytes, document)) {
                prop_assert!(extent.len == 0 || extent.first_token >= done);
                done = done.max(extent.first_token + u64::from(extent.len));
                prop_assert!(done * header.token_type.bytes() <= bin_bytes);
            }
        }
    }
}
