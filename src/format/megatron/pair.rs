//! Reading a `.bin` of token ids with its `.idx` of lengths.
//!
//! The index is mapped, because a shuffle over all documents goes through it at random. Tokens are
//! read only when a row needs them.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use nix::sys::resource::{Resource, getrlimit};

use super::index::{BadIndex, IndexHeader};
use super::untrained;
use crate::error::{Result, error, fail};
use crate::format::{DataFile, Extent, StoredTokens};
use crate::record::error::{RecordError, bad};
use crate::storage::{Handle, Mapped, Object, Prefetched};

/// The `.bin` files that are kept open, in all sources.
static KEPT_OPEN: AtomicU64 = AtomicU64::new(0);

pub struct MegatronTokens {
    tokens: Arc<Object>,
    index: Mapped,
    untrained: Option<Mapped>,
    header: IndexHeader,
    /// The open `.bin`, or `None` if too many files were open when it was first read.
    kept_open: OnceLock<Option<Arc<dyn Handle>>>,
}

impl MegatronTokens {
    pub fn open(file: &DataFile, index: &Arc<Object>) -> Result<Self> {
        let (tokens, index) = (file.object.clone(), Mapped::open(index)?);
        let header = index.read(|bytes| IndexHeader::read(bytes, tokens.size()))?.map_err(
            |BadIndex(cause)| {
                error!(Data, "{}: {cause}. Copy or write the pair again", index.file.path.display())
            },
        )?;
        let untrained = file.untrained.as_ref().map(Mapped::open).transpose()?;
        if let Some(runs) = &untrained
            && !runs.read(untrained::is_sound)?
        {
            let path = runs.file.path.display();
            fail!(Data, "{path} is not a loss mask that this batchring reads");
        }
        Ok(Self { tokens, index, untrained, header, kept_open: OnceLock::new() })
    }

    fn kept_open(&self) -> Option<&dyn Handle> {
        self.kept_open.get_or_init(|| self.open_to_keep()).as_deref()
    }

    /// A quarter of the allowed descriptors go to the first files read. Under a shuffle all files
    /// are equally likely to come next, so no other choice would be better.
    fn open_to_keep(&self) -> Option<Arc<dyn Handle>> {
        let budget = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft / 4);
        let file = self.tokens.open().ok()?;
        let claim = |open| (open < budget).then_some(open + 1);
        KEPT_OPEN.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim).ok().map(|_| file)
    }
}

impl StoredTokens for MegatronTokens {
    fn name(&self) -> String {
        "megatron".into()
    }

    fn documents(&self) -> u64 {
        self.header.documents as u64
    }

    fn token_bytes(&self) -> u64 {
        self.header.token_type.bytes()
    }

    /// Brings the entries of these documents into the cache. In a loop this short the waits for
    /// memory overlap, which they do not in `extent`.
    fn prefetch(&self, documents: &mut dyn Iterator<Item = u64>) -> Result<()> {
        self.index.read(|bytes| {
            let first = |document| self.header.boundary(bytes, document as usize) as usize;
            let sequences: Vec<_> = documents.map(first).collect();
            let inside = sequences.into_iter().filter(|&at| at < self.header.sequences);
            std::hint::black_box(inside.fold(0, |sum, at| sum ^ self.header.end(bytes, at)));
        })
    }

    fn extent(&self, document: u64) -> Result<Result<Extent, RecordError>> {
        let extent = self.index.read(|bytes| self.header.extent(bytes, document as usize))?;
        if extent.is_err() {
            self.index.file.check_path_unchanged()?;
        }
        Ok(extent.map_err(|cause| bad!("the .idx is inconsistent: {cause}")))
    }

    fn untrained_runs(&self, extent: Extent, runs: &mut Vec<Range<u32>>) -> Result<()> {
        let Some(file) = &self.untrained else { return Ok(()) };
        file.read(|bytes| untrained::append_runs(bytes, extent, runs))
    }

    fn prefetch_ids(&self, tokens: Range<u64>) -> Prefetched {
        let width = self.header.token_type.bytes();
        self.tokens.prefetch(tokens.start * width..tokens.end * width)
    }

    fn append_ids(&self, tokens: Range<u64>, out: &mut Vec<u32>) -> Result<()> {
        let width = self.header.token_type.bytes();
        let len = ((tokens.end - tokens.start) * width) as usize;
        thread_local!(static BYTES: RefCell<Vec<u8>> = RefCell::default());
        BYTES.with_borrow_mut(|bytes| {
            bytes.resize(len.max(bytes.len()), 0);
            let bytes = &mut bytes[..len];
            let mut read = |file: &dyn Handle| file.read_at(bytes, tokens.start * width);
            let outcome = match self.kept_open() {
                Some(file) => read(file),
                None => read(&*self.tokens.open()?),
            };
            outcome.or_else(|cause| {
                self.check_ids_unchanged().and(Err(self.tokens.read_error(cause)))
            })?;
            self.header.token_type.widen(bytes, out);
            Ok(())
        })
    }

    fn check_index_unchanged(&self) -> Result<()> {
        self.index.check_reads()?;
        self.untrained.iter().try_for_each(Mapped::check_reads)
    }

    fn check_ids_unchanged(&self) -> Result<()> {
        match self.kept_open() {
            Some(file) => self.tokens.check_unchanged(file),
            None => self.tokens.check_path_unchanged(),
        }
    }
}

impl Drop for MegatronTokens {
    fn drop(&mut self) {
        if let Some(Some(_)) = self.kept_open.get() {
            KEPT_OPEN.fetch_sub(1, Ordering::Relaxed);
        }
    }
}
