//! What a file turned out to be: the traits that every format is read through.

use std::ops::Range;

use super::{Chunk, Decoder, Lookup, RecordPlace};
use crate::error::Result;
use crate::frozen::BLOCK_BYTES;
use crate::record::RecordError;
use crate::record::rules::Syntax;
use crate::storage::Prefetched;

pub enum Layout {
    Records(Box<dyn Records>),
    Tokens(Box<dyn StoredTokens>),
}

/// A file whose records are read and parsed when the stream reaches them.
///
/// It divides into blocks that can be read alone, or else into runs that are decoded in order.
pub trait Records: Send + Sync {
    /// The format's name, such as `jsonl` or `json, gzip, utf-16`. It goes into fingerprints, so it
    /// never changes.
    fn name(&self) -> String;

    fn syntax(&self) -> Syntax;

    /// Whether a record may be a conversation or a completion.
    fn may_hold_examples(&self) -> bool;

    /// The number of blocks that can be read alone, or 0 if the file has runs instead.
    fn blocks(&self) -> u64 {
        0
    }

    /// About how many bytes each of those blocks decodes to.
    fn block_bytes(&self) -> u64 {
        BLOCK_BYTES
    }

    /// Replaces `chunk` by one of those blocks.
    fn read_block(&self, _index: u64, _chunk: &mut Chunk) -> Result<()> {
        unreachable!("it has no block that can be read alone")
    }

    /// About how many bytes each run decodes to. A run can be decoded without those before it.
    fn runs(&self) -> Vec<u64>;

    /// The rows of each run, if the file is a table.
    fn groups(&self) -> Option<Vec<Range<u64>>> {
        None
    }

    /// A decoder for one run, which gives it in the blocks of stream version 1.
    fn open_run(&self, run: usize) -> Result<Box<dyn Decoder>>;

    /// The slice that a new decoder starts with, and that decoder, which gives a chunk for each
    /// slice or several for a large one. It may start before `slicing.first`, and the chunks before
    /// that need not be complete.
    fn open_slices(&self, slicing: &Slicing) -> Result<(u64, Box<dyn Decoder>)>;

    /// About how much memory such a decoder comes to hold, as far as that is known beforehand.
    fn decoder_bytes(&self) -> u64 {
        0
    }

    /// A decoder for the records in file order, from the one at `offset` or an earlier one.
    fn open_at(&self, offset: u64) -> Result<Box<dyn Decoder>>;

    /// Whether `open_at` takes time in proportion to what is read, wherever it starts.
    fn can_seek(&self) -> bool {
        false
    }

    /// Where the record at `offset` is.
    fn place(&self, offset: u64, _: Lookup) -> RecordPlace {
        RecordPlace::at(self.syntax(), offset)
    }

    /// The places of the records at some rising `offsets`. Lines are counted in one reading.
    fn places(&self, offsets: &[u64]) -> Result<Vec<RecordPlace>> {
        Ok(offsets.iter().map(|&offset| self.place(offset, Lookup::Always)).collect())
    }

    /// A place as a message says it, such as "line 7". `None` if the file is one record.
    fn describe(&self, offset: u64, lookup: Lookup) -> Option<String> {
        Some(self.place(offset, lookup).to_string())
    }
}

/// How a file, or some of its runs, is cut into slices. Which records a slice has depends on nothing
/// but the file and the first three fields.
pub struct Slicing {
    /// The runs that are cut. `None` is all of them.
    pub runs: Option<Range<u32>>,
    pub slices: u64,
    /// The seed of the runs' order, if they are shuffled.
    pub order: Option<u64>,
    /// The first slice that is wanted.
    pub first: u64,
    /// Whether damage is a bad record in every slice that it empties, and not only in the first. A
    /// job that stops at bad records must stop whichever slice it starts at.
    pub repeats_damage: bool,
    /// Whether what lies before `first` may be passed over undecoded, along with any damage in it.
    pub may_jump: bool,
}

/// A file of documents whose tokens stay in it until a row needs them.
pub trait StoredTokens: Send + Sync {
    /// As [`Records::name`].
    fn name(&self) -> String;

    fn documents(&self) -> u64;

    /// The bytes that a token takes in the file.
    fn token_bytes(&self) -> u64;

    /// A hint that the extents of these documents are wanted next.
    fn prefetch(&self, documents: &mut dyn Iterator<Item = u64>) -> Result<()>;

    /// Where a document is, or why it is a bad record.
    fn extent(&self, document: u64) -> Result<Result<Extent, RecordError>>;

    /// Appends each run of a document's tokens that has no loss, in order.
    fn untrained_runs(&self, extent: Extent, runs: &mut Vec<Range<u32>>) -> Result<()>;

    /// Starts to fetch what `untrained_runs` will read of a document, if the file is remote.
    fn prefetch_untrained(&self, _document: u64) -> Prefetched {
        Prefetched::default()
    }

    /// Starts to fetch what `append_ids` will read, if the file is remote.
    fn prefetch_ids(&self, _tokens: Range<u64>) -> Prefetched {
        Prefetched::default()
    }

    /// Appends `tokens` of the file. They are not checked against any vocabulary, and must not be
    /// used before [`Self::check_ids_unchanged`].
    fn append_ids(&self, tokens: Range<u64>, out: &mut Vec<u32>) -> Result<()>;

    fn check_ids_unchanged(&self) -> Result<()>;

    /// Fails if the extents or the loss masks that were read may be those of a changed file.
    fn check_index_unchanged(&self) -> Result<()>;
}

/// A stored document's tokens in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub first_token: u64,
    pub len: u32,
}

impl Layout {
    pub fn name(&self) -> String {
        match self {
            Self::Records(records) => records.name(),
            Self::Tokens(tokens) => tokens.name(),
        }
    }

    pub fn runs(&self) -> Vec<u64> {
        self.records().map_or_else(Vec::new, Records::runs)
    }

    pub fn records(&self) -> Option<&dyn Records> {
        if let Self::Records(records) = self { Some(&**records) } else { None }
    }

    pub fn tokens(&self) -> Option<&dyn StoredTokens> {
        if let Self::Tokens(tokens) = self { Some(&**tokens) } else { None }
    }
}
