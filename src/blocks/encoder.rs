//! Tokenizes the records of a block, and says what each has given.

use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use super::finding::Finding;
use super::source::{BlockRead, BlockRequest, Item, Locator, ReadBuffers, Side, Source};
use crate::error::{Result, contain_panic};
use crate::ledger::Respelling;
use crate::record::Ids as GivenIds;
use crate::record::forms::spells_messages;
use crate::record::{Content, DocumentId, MaybeValues, Record, RecordError, Revision};
use crate::tokenize::{self, IdLists, ListedText, RecordNotes, Tokenizer};

/// Shorter texts wait until they are this many bytes together.
const TOGETHER_BYTES: usize = 16 << 10;

/// The ids that a worker keeps room for between blocks; a huge document's room is given back.
const KEPT_CAPACITY: usize = 1 << 19;

/// The buffers that a worker keeps from block to block.
#[derive(Default)]
pub struct WorkerBuffers {
    source: ReadBuffers,
    ids: Vec<u32>,
    short_texts: ShortTexts,
}

/// Texts that wait to be tokenized together.
#[derive(Default)]
struct ShortTexts {
    joined: String,
    records: Vec<(Range<usize>, RecordFacts)>,
    /// The `split_special_tokens` of them all.
    split_special: Option<bool>,
    ids: IdLists,
}

/// What is known of a record besides its content.
#[derive(Clone)]
struct RecordFacts {
    locator: Locator,
    id: Option<DocumentId>,
    /// What an expression of `keep` gives it, or else 1.
    chance: f64,
    values: MaybeValues,
    repaired: bool,
    notes: RecordNotes,
}

/// What takes the findings of a block, until it breaks.
pub trait FindingSink {
    fn take(&mut self, locator: Locator, finding: Finding) -> ControlFlow<()>;
}

pub struct Encoded {
    pub read: BlockRead,
    /// The part of the time that went to the tokenizer.
    pub tokenizing: Duration,
}

struct RecordEncoder<'a, S> {
    sink: &'a mut S,
    ids: &'a mut Vec<u32>,
    tokenizing: Duration,
    tokenizer: &'a Tokenizer,
    source: &'a Source,
    request: &'a BlockRequest,
}

impl ShortTexts {
    fn clear(&mut self) {
        self.joined.clear();
        self.records.clear();
    }
}

/// Reads a block into `sink`, and then gives that to `finish` with the ids of all its documents.
pub fn encode<S: FindingSink, T>(
    tokenizer: &Tokenizer,
    source: &Source,
    (request, side): (&BlockRequest, Side),
    WorkerBuffers { source: reading, ids, short_texts }: &mut WorkerBuffers,
    mut sink: S,
    finish: impl FnOnce(S, Encoded, &[u32]) -> Result<T>,
) -> Result<T> {
    let outcome = contain_panic(|| {
        let tokenizing = Duration::ZERO;
        let mut encoder =
            RecordEncoder { sink: &mut sink, ids, tokenizing, tokenizer, source, request };
        let take = |locator, item: Result<Item, _>| encoder.take(locator, item, short_texts);
        let read = source.read_block(request, side, reading, take)?;
        let _ = encoder.add_short_texts(short_texts);
        let tokenizing = encoder.tokenizing;
        finish(sink, Encoded { read, tokenizing }, ids)
    });
    short_texts.clear();
    ids.clear();
    ids.shrink_to(KEPT_CAPACITY);
    outcome
}

impl<S: FindingSink> RecordEncoder<'_, S> {
    fn take(
        &mut self,
        locator: Locator,
        item: Result<Item, RecordError>,
        waiting: &mut ShortTexts,
    ) -> ControlFlow<()> {
        let mut record = match item {
            Ok(Item::Record(record)) => record,
            Ok(Item::Stored { first_token, len, untrained, id, raw_file }) => {
                let untrained = untrained.to_vec();
                let stored = Finding::Stored { first_token, len, untrained, id, raw_file };
                return self.sink.take(locator, stored);
            }
            Err(cause) => {
                self.add_short_texts(waiting)?;
                return self.note_bad(locator, cause);
            }
        };
        let Record { repaired, respellings, revisions, .. } = record;
        let values = record.labels.as_mut().and_then(|labels| labels.values.take());
        let (id, chance) = match self.source.names_documents && record.left_out.is_none() {
            true => self.id_and_chance(locator, &mut record, waiting)?,
            false => (None, 1.0),
        };
        let notes = RecordNotes { respellings, revisions, ..RecordNotes::default() };
        let mut facts = RecordFacts { locator, id, chance, values, repaired, notes };
        if let Content::Text(text) = record.content {
            self.tokenizer.note_revisions(&[text], &mut facts.notes.revisions);
            facts.notes.spells_messages = spells_messages(text);
        }
        match record {
            Record { left_out: Some(reason), .. } => {
                if !revisions.is_empty() {
                    self.add_short_texts(waiting)?;
                }
                self.sink.take(locator, Finding::LeftOut(reason, revisions))?;
            }
            Record { content: Content::Text(text), .. }
                if text.len() < TOGETHER_BYTES && self.tokenizer.has_engine() =>
            {
                let split_special = self.source.split_special_tokens(locator);
                if split_special != waiting.split_special {
                    self.add_short_texts(waiting)?;
                    waiting.split_special = split_special;
                }
                let start = waiting.joined.len();
                waiting.joined.push_str(text);
                waiting.records.push((start..waiting.joined.len(), facts));
                if waiting.joined.len() >= TOGETHER_BYTES {
                    self.add_short_texts(waiting)?;
                }
            }
            Record { content, .. } => {
                self.add_short_texts(waiting)?;
                let started = Instant::now();
                let flow = self.add(content, facts);
                self.tokenizing += started.elapsed();
                flow?;
            }
        }
        ControlFlow::Continue(())
    }

    fn id_and_chance(
        &mut self,
        locator: Locator,
        record: &mut Record,
        waiting: &mut ShortTexts,
    ) -> ControlFlow<(), (Option<DocumentId>, f64)> {
        let (named, chance) = record.labels.take().map_or((None, Ok(1.0)), |it| (it.id, it.chance));
        let id = named.or_else(|| match record.content {
            Content::Text(text) => Some(DocumentId::of_bytes(text.as_bytes())),
            Content::Example(example) => Some(DocumentId::of_example(example)),
            Content::Ids(_) | Content::Blank => None,
        });
        let cause = match chance {
            Ok(chance) => return ControlFlow::Continue((id, chance)),
            Err(cause) => cause,
        };
        self.add_short_texts(waiting)?;
        let excluded_as = match record.content {
            Content::Ids(given) if id.is_none() => Some(DocumentId::of_tokens(given.ids)),
            _ => id,
        };
        let lookup = self.request.lookup(locator);
        self.sink.take(locator, Finding::NoChance(cause, lookup, excluded_as))?;
        ControlFlow::Continue((id, 0.0))
    }

    fn add_short_texts(&mut self, waiting: &mut ShortTexts) -> ControlFlow<()> {
        if waiting.records.is_empty() {
            return ControlFlow::Continue(());
        }
        let (started, ShortTexts { joined, records, split_special, ids: lists }) =
            (Instant::now(), &mut *waiting);
        let texts = records.iter().map(|(span, _)| &joined[span.clone()]);
        let flow = (self.tokenizer.encode_together(texts, *split_special, lists).zip(&*records))
            .try_for_each(|(text, (_, facts))| self.add_text(text, *split_special, facts.clone()));
        waiting.clear();
        self.tokenizing += started.elapsed();
        flow
    }

    fn add(&mut self, content: Content, mut facts: RecordFacts) -> ControlFlow<()> {
        let (start, locator) = (self.ids.len(), facts.locator);
        let needs_engine = !matches!(content, Content::Blank | Content::Text("") | Content::Ids(_));
        if needs_engine && !self.tokenizer.has_engine() {
            let record = self.source.describe(locator, self.request.lookup(locator));
            return self.sink.take(locator, Finding::Failed(tokenize::missing(&record)));
        }
        let (split_special, notes) = (self.source.split_special_tokens(locator), &mut facts.notes);
        let untrained = match content {
            Content::Text(text) => return self.add_text(text.into(), split_special, facts),
            Content::Example(example) => {
                let (ids, values) = (&mut *self.ids, &mut facts.values);
                let encoded =
                    self.tokenizer.encode_example(example, split_special, ids, notes, values);
                encoded.and_then(|it| self.source.refuse_late_example(locator).map(|()| it))
            }
            Content::Blank => return self.sink.take(locator, Finding::Blank(facts.notes)),
            Content::Ids(given) => return self.add_ids(facts, given),
        };
        self.end_record(start, facts, untrained)
    }

    fn add_text(
        &mut self,
        text: ListedText,
        split_special: Option<bool>,
        mut facts: RecordFacts,
    ) -> ControlFlow<()> {
        let start = self.ids.len();
        let encoded = self.tokenizer.encode_around(text, split_special, self.ids, &mut facts.notes);
        self.end_record(start, facts, encoded.map(|_| Vec::new()))
    }

    /// A record of ids may hold several documents.
    fn add_ids(&mut self, facts: RecordFacts, given: GivenIds) -> ControlFlow<()> {
        let RecordFacts { locator, id, chance, values, repaired, notes } = facts;
        if let Err(cause) = self.tokenizer.check_vocabulary(given.ids) {
            return self.note_bad(locator, cause.by(notes.revisions.accepting()));
        }
        // A flat file is cut after its EOS, so its documents cannot be told to start at a token.
        if let Some(bos) = self.tokenizer.named_bos()
            && (!given.takes_eos
                || given
                    .documents()
                    .any(|(ids, _)| ids.first().is_some_and(|&it| it != i64::from(bos))))
        {
            let cause =
                format!("token ids are read as they are, and get no BOS {bos}: leave bos out");
            return self.note_bad(locator, RecordError::from(cause).never_skipped());
        }
        for (document, untrained) in given.documents() {
            let start = self.ids.len();
            self.tokenizer.accept(document, given.takes_eos, self.ids);
            let (given_len, len) = (document.len() as u32, self.len_from(start));
            // An added EOS is trained if the token before it is.
            let extend =
                |run: Range<u32>| run.start..if run.end == given_len { len } else { run.end };
            let label = || (id.unwrap_or_else(|| DocumentId::of_tokens(document)), chance);
            let label = self.source.names_documents.then(label);
            let (untrained, values) = (untrained.map(extend).collect(), values.clone());
            self.sink.take(locator, Finding::Document { len, untrained, label, values })?;
        }
        self.sink.take(locator, Finding::Sound { repaired, notes })
    }

    /// Ends a record of one document, whose ids begin at `start`. An error is why the record is bad.
    fn end_record(
        &mut self,
        start: usize,
        RecordFacts { locator, id, chance, values, repaired, mut notes }: RecordFacts,
        untrained: Result<Vec<Range<u32>>, RecordError>,
    ) -> ControlFlow<()> {
        match untrained {
            Ok(untrained) => {
                let (len, label) = (self.len_from(start), id.map(|id| (id, chance)));
                self.sink.take(locator, Finding::Document { len, untrained, label, values })?;
                notes
                    .revisions
                    .note_if(notes.respellings.has(Respelling::Bos), Revision::SingleBos);
                self.sink.take(locator, Finding::Sound { repaired, notes })
            }
            Err(cause) => {
                // The ids must be the documents' tokens and no others.
                self.ids.truncate(start);
                self.note_bad(locator, cause.by(notes.revisions))
            }
        }
    }

    fn note_bad(&mut self, locator: Locator, cause: RecordError) -> ControlFlow<()> {
        self.sink.take(locator, Finding::Bad(cause, self.request.lookup(locator)))
    }

    /// The length of the document whose ids begin at `start`.
    fn len_from(&self, start: usize) -> u32 {
        u32::try_from(self.ids.len() - start).expect("records have a limit")
    }
}
