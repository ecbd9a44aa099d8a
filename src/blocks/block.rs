//! A block of a file, tokenized.

use std::any::Any;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::source::{BadRecord, Locator, Origin, Source};
use crate::cpu::{prefetch, vectorised};
use crate::error::{Error, Result, error};
use crate::format::{ChunkPlaces, Lookup, RecordPlace};
use crate::ledger::{Ledger, RespellingCounts};
use crate::record::{DocumentId, DocumentValues, MaybeValues, Release, Revisions};
use crate::storage::Prefetched;
use crate::tokenize;

/// Cache lines of a document that are fetched early. The processor fetches the rest by itself.
const WARMED_LINES: usize = 4;

/// A record that an older release read otherwise.
#[derive(Clone, Copy, Debug)]
pub struct ChangedRecord {
    /// The number of the block's documents before the record.
    pub document: u32,
    /// The number of documents that the record gave then, or `None` if that is not sure.
    pub documents_then: Option<u32>,
    pub documents_now: u32,
}

/// The documents of a block, up to whatever stopped it.
#[derive(Default)]
pub struct Block {
    /// The index of the block's source in the job.
    pub source: usize,
    /// The part of its time that went to the tokenizer.
    pub(super) tokenizing: Duration,
    pub(super) ids: BlockIds,
    pub(super) documents: Vec<BlockDocument>,
    /// One for each document, or none if the source does not name its documents.
    pub(super) labels: Vec<Label>,
    /// By the documents' indices. It ends with the last that has any.
    pub(super) values: Vec<MaybeValues>,
    pub(super) has_turn_weights: bool,
    pub places: ChunkPlaces,
    /// The runs of tokens that get no loss, each with its document's index, in order.
    pub(super) untrained: Vec<(u32, Range<u32>)>,
    /// The records that needed rules which some release lacked, each with the range of its documents.
    pub(super) revised: Vec<(Range<u32>, Revisions)>,
    /// The counts of the block's records that gave no document, or were changed.
    pub ledger: Ledger,
    pub respellings: RespellingCounts,
    pub(super) stops_at_bad_records: bool,
    /// Under `on_error="fail"`, the documents end here.
    pub first_bad: Option<BadRecord>,
    pub first_blank: Option<Locator>,
    /// Why the block could not be read at all. This is not reported until a reader gets here.
    pub failure: Option<Error>,
    /// About how much of the source's files it stands for.
    pub source_bytes: u64,
    /// Whether a further part of its slice follows it.
    pub continues: bool,
    /// Keeps what it came from, such as its decoder, alive for the blocks after it.
    pub(super) _reading: Option<Arc<dyn Any + Send + Sync>>,
}

pub(super) struct BlockDocument {
    /// The document's first token among the block's ids, or in its file if it is stored.
    start: u64,
    len: u32,
    /// The sum of its ids, or the low bits of `start` if it is stored.
    sum: u32,
    file: u32,
    offset: u64,
}

/// A document's id, and what `exclude` and `keep` say of it.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub id: DocumentId,
    pub is_excluded: bool,
    pub chance: f64,
}

/// Windows are most of the daemon's memory, so ids are kept as narrow as they allow.
pub(super) enum BlockIds {
    Narrow(Box<[u16]>),
    Wide(Box<[u32]>),
    /// Left in Megatron files, so that a machine reads only its own ranks' tokens.
    Stored {
        source: Arc<Source>,
        limit: u32,
    },
    /// Left in the cache, for the same reason.
    Cached(Vec<IdRun>),
}

/// Some documents whose tokens follow each other in a chunk that the cache keeps.
pub(super) struct IdRun {
    /// The first of them among the block's tokens, and among the chunk's.
    pub start: u64,
    pub first: u64,
    pub reader: Arc<dyn KeptReader>,
    /// The chunk's index among the reader's.
    pub chunk: usize,
}

pub(super) trait KeptReader: Send + Sync {
    fn append_ids(&self, chunk: usize, tokens: Range<u64>, out: &mut Vec<u32>) -> Result<()>;
}

/// The sum of a document's ids, and `bits` with all that are set in them.
#[inline(always)]
pub(super) fn sum_and_bits(ids: &[u32], bits: u32) -> (u32, u32) {
    ids.iter().fold((0, bits), |(sum, bits), &id| (sum.wrapping_add(id), bits | id))
}

impl Default for BlockIds {
    fn default() -> Self {
        Self::Narrow(Box::default())
    }
}

impl Block {
    pub(super) fn push(
        &mut self,
        Locator { file, offset }: Locator,
        label: Option<Label>,
        start: u64,
        len: u32,
        untrained: impl Iterator<Item = Range<u32>>,
    ) {
        if len == 0 {
            self.ledger.empty_documents += 1;
            return;
        }
        let index = self.documents.len() as u32;
        self.untrained.extend(untrained.map(|run| (index, run)));
        self.labels.extend(label);
        self.documents.push(BlockDocument { start, len, sum: start as u32, file, offset });
    }

    /// Takes the ids of all its documents, and keeps them as narrow as they allow.
    pub(super) fn keep_ids(&mut self, ids: &[u32]) {
        self.ids = vectorised(
            #[inline(always)]
            |_| {
                let mut all_bits = 0;
                for document in &mut self.documents {
                    let own = &ids[document.start as usize..][..document.len as usize];
                    (document.sum, all_bits) = sum_and_bits(own, all_bits);
                }
                match all_bits <= u32::from(u16::MAX) {
                    true => BlockIds::Narrow(ids.iter().map(|&id| id as u16).collect()),
                    false => BlockIds::Wide(ids.into()),
                }
            },
        );
    }

    /// Gives the last document the sum of its ids, where those are not at hand.
    pub(super) fn set_last_sum(&mut self, sum: u32) {
        self.documents.last_mut().expect("a document has been pushed").sum = sum;
    }

    pub(super) fn set_last_values(&mut self, values: Box<DocumentValues>) {
        self.has_turn_weights |= !values.turn_weights.is_empty();
        self.values.resize(self.documents.len() - 1, None);
        self.values.push(Some(values));
    }

    pub fn values(&self, index: usize) -> &DocumentValues {
        self.values.get(index).and_then(Option::as_deref).unwrap_or(DocumentValues::NONE)
    }

    pub fn has_turn_weights(&self) -> bool {
        self.has_turn_weights
    }

    pub fn document_count(&self) -> usize {
        self.documents.len()
    }

    pub fn document_len(&self, index: usize) -> u32 {
        self.documents[index].len
    }

    /// A number that is likely to differ between two documents, made of the length and the ids.
    pub fn document_mark(&self, index: usize) -> u64 {
        let BlockDocument { len, sum, .. } = self.documents[index];
        u64::from(len) << 32 | u64::from(sum)
    }

    pub fn locator(&self, index: usize) -> Locator {
        let BlockDocument { file, offset, .. } = self.documents[index];
        Locator { file, offset }
    }

    /// `None` unless the source names its documents.
    pub fn document_id(&self, index: usize) -> Option<DocumentId> {
        self.labels.get(index).map(|label| label.id)
    }

    pub fn is_excluded(&self, index: usize) -> bool {
        self.labels.get(index).is_some_and(|label| label.is_excluded)
    }

    /// The chance that `keep` gives a document in each pass, from 0 to 1.
    pub fn chance(&self, index: usize) -> f64 {
        self.labels.get(index).map_or(1.0, |label| label.chance)
    }

    /// Where a document's record is, in a job that names lines. In a file of plain lines that is a
    /// byte, as the lines before the block have not been counted.
    pub fn place(&self, index: usize) -> RecordPlace {
        let offset = self.documents[index].offset;
        match self.ids {
            BlockIds::Stored { .. } => RecordPlace::Document(offset + 1),
            _ => self.places.place(offset),
        }
    }

    /// A document's file and place, or those of the raw record that it was prepared from. The job
    /// must name lines and documents.
    pub fn origin(&self, index: usize, source: &Source) -> Result<Origin> {
        source.origin(self.locator(index), self.place(index))
    }

    /// The records of which an older release made something else, in order.
    pub fn read_otherwise(&self, by: Release) -> impl Iterator<Item = ChangedRecord> {
        self.revised.iter().filter_map(move |(documents, revisions)| {
            let (document, documents_now) = (documents.start, documents.len() as u32);
            // A run that stops at bad records has got past none.
            let was_sound = self.stops_at_bad_records;
            revisions.changes(by, documents_now).then(|| ChangedRecord {
                document,
                documents_then: revisions.documents_in(by, documents_now, was_sound),
                documents_now,
            })
        })
    }

    /// Notes the rules that a record needed. Its documents, if any, are those from `first` on.
    pub(super) fn note_revisions(&mut self, first: usize, revisions: Revisions) {
        if !revisions.is_empty() {
            self.revised.push((first as u32..self.documents.len() as u32, revisions));
        }
    }

    pub fn has_untrained(&self) -> bool {
        !self.untrained.is_empty()
    }

    /// `None` if the document has no loss mask. Otherwise the index of its first trained token, or
    /// its length if none is trained.
    pub fn first_target(&self, index: usize) -> Option<NonZeroU32> {
        let run = self.untrained(index, 0).next()?;
        NonZeroU32::new(if run.start <= 1 { run.end } else { 1 })
    }

    /// The runs of a document's tokens that get no loss and end after `from`, in order.
    pub fn untrained(&self, index: usize, from: u32) -> impl Iterator<Item = Range<u32>> {
        let index = index as u32;
        let first = self.untrained.partition_point(|(at, run)| (*at, run.end) <= (index, from));
        let runs = self.untrained[first..].iter().take_while(move |(at, _)| *at == index);
        runs.map(|(_, run)| run.clone())
    }

    /// Appends some of a document's tokens. Only those that are not in memory can fail.
    pub fn append_ids(&self, index: usize, tokens: Range<u32>, out: &mut Vec<u32>) -> Result<()> {
        self.append_unchecked(index, tokens, out)?;
        self.stored_in(index).map_or(Ok(()), |(source, file)| source.check_stored(file))
    }

    pub fn holds_ids(&self) -> bool {
        matches!(self.ids, BlockIds::Narrow(_) | BlockIds::Wide(_))
    }

    /// All its documents' tokens in order, if it holds them as 16-bit numbers.
    pub fn narrow_ids(&self) -> Option<&[u16]> {
        if let BlockIds::Narrow(ids) = &self.ids { Some(ids) } else { None }
    }

    /// All its documents' tokens in order, if it holds them as 32-bit numbers.
    pub fn wide_ids(&self) -> Option<&[u32]> {
        if let BlockIds::Wide(ids) = &self.ids { Some(ids) } else { None }
    }

    /// Starts to bring the first of some tokens of a document into the processor's cache.
    pub fn warm(&self, index: usize, tokens: Range<u32>) {
        fn warm<Id>(ids: &[Id], first: usize, count: usize) {
            let lines = ids[first..first + count].iter().step_by(64 / size_of::<Id>());
            lines.take(WARMED_LINES).for_each(prefetch);
        }
        let first = self.documents[index].start as usize + tokens.start as usize;
        match &self.ids {
            BlockIds::Narrow(ids) => warm(ids, first, tokens.len()),
            BlockIds::Wide(ids) => warm(ids, first, tokens.len()),
            BlockIds::Stored { .. } | BlockIds::Cached(_) => {}
        }
    }

    /// The source and the file of a stored document.
    pub fn stored_in(&self, index: usize) -> Option<(&Source, u32)> {
        let BlockIds::Stored { source, .. } = &self.ids else { return None };
        Some((source, self.documents[index].file))
    }

    /// Starts to fetch some of a document's tokens, if they are stored in a remote file.
    pub fn prefetch(&self, index: usize, tokens: Range<u32>) -> Prefetched {
        let Some((source, file)) = self.stored_in(index) else { return Prefetched::default() };
        let start = self.documents[index].start;
        source.prefetch_stored(file, start + u64::from(tokens.start)..start + u64::from(tokens.end))
    }

    /// As [`Self::append_ids`], but the caller checks that the file which they are
    /// [`Self::stored_in`] has not changed. One check then serves many documents.
    pub fn append_unchecked(
        &self,
        index: usize,
        tokens: Range<u32>,
        out: &mut Vec<u32>,
    ) -> Result<()> {
        let start = self.documents[index].start;
        let tokens = start + u64::from(tokens.start)..start + u64::from(tokens.end);
        let range = tokens.start as usize..tokens.end as usize;
        match &self.ids {
            BlockIds::Narrow(ids) => vectorised(
                #[inline(always)]
                |_| out.extend(ids[range].iter().map(|&id| u32::from(id))),
            ),
            BlockIds::Wide(ids) => out.extend_from_slice(&ids[range]),
            BlockIds::Cached(runs) => {
                let run = &runs[runs.partition_point(|run| run.start <= start) - 1];
                let [from, to] = [tokens.start, tokens.end].map(|at| at - run.start + run.first);
                run.reader.append_ids(run.chunk, from..to, out)?;
            }
            BlockIds::Stored { source, limit } => {
                let (locator, before) = (self.locator(index), out.len());
                source.append_stored(locator.file, tokens, out)?;
                // The sign bit tells, which vectorises better than a comparison does.
                let signs = |signs, &id: &u32| signs | id | (limit - 1).wrapping_sub(id);
                let signs = vectorised(
                    #[inline(always)]
                    |_| out[before..].iter().fold(0, signs),
                );
                if (signs as i32) < 0 {
                    source.check_stored(locator.file)?;
                    let highest = out[before..].iter().fold(0, |highest, &id| id.max(highest));
                    let cause = tokenize::outside_vocabulary((highest as i32).into(), *limit);
                    let record = source.describe(locator, Lookup::IfNear);
                    return Err(error!(
                        Data,
                        "{record}: {cause}. It cannot be skipped, as other machines do not read it"
                    ));
                }
            }
        }
        Ok(())
    }
}
