//! Turns the records of a block into its documents.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Instant;

use super::block::{Block, BlockIds, Label};
use super::source::{BadRecord, BlockRequest, Item, Locator, ReadBuffers, Source};

use crate::error::{Result, contain_panic};
use crate::ledger::Respelling;
use crate::record::Ids as GivenIds;
use crate::record::{Content, DocumentId, Record, RecordError, Revision};
use crate::text::excerpt;
use crate::tokenize::{self, IdLists, RecordNotes, Tokenizer};

/// Shorter texts wait until they are this many bytes together.
const TOGETHER_BYTES: usize = 16 << 10;

/// Fewer records than this may all quote one token by chance.
const LEAST_USUAL_QUOTES: usize = 8;

/// BlockIds that a worker keeps room for between blocks; a huge document's room is given back.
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
#[derive(Clone, Copy)]
struct RecordFacts {
    locator: Locator,
    /// The id of a record of token ids is set only by `id_key`.
    id: Option<DocumentId>,
    /// The value of an expression in `keep`, or 1.
    chance: f64,
    repaired: bool,
    notes: RecordNotes,
}

struct BlockBuilder<'a> {
    block: Block,
    ids: &'a mut Vec<u32>,
    is_stored: bool,
    /// For each special token that records quote without a setting, the first of those and their number.
    quoted: BTreeMap<u32, (Locator, usize)>,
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

/// Reads and tokenizes a block. A failure is kept in the block, for the reader that reaches it.
pub fn build(
    tokenizer: &Tokenizer,
    source: &Arc<Source>,
    request: &BlockRequest,
    buffers: &mut WorkerBuffers,
) -> Block {
    let block = contain_panic(|| try_build(tokenizer, source, request, buffers));
    buffers.short_texts.clear();
    buffers.ids.clear();
    buffers.ids.shrink_to(KEPT_CAPACITY);
    let block =
        block.unwrap_or_else(|failure| Block { failure: Some(failure), ..Block::default() });
    Block { _decoder: request.decoder(), ..block }
}

fn try_build(
    tokenizer: &Tokenizer,
    source: &Arc<Source>,
    request: &BlockRequest,
    WorkerBuffers { source: reading, ids, short_texts }: &mut WorkerBuffers,
) -> Result<Block> {
    let mut builder = BlockBuilder {
        block: Block::default(),
        is_stored: false,
        quoted: BTreeMap::new(),
        tokenizer,
        ids,
        source,
        request,
    };
    let outcome = source
        .read_block(request, reading, |locator, item| builder.take(locator, item, short_texts))?;
    let _ = builder.add_short_texts(short_texts);
    builder.refuse_usual_quotes();

    let BlockBuilder { mut block, ids, is_stored, .. } = builder;
    block.stops_at_bad_records = source.stops_at_bad_records;
    (block.source_bytes, block.continues) = (outcome.stored_bytes, outcome.continues);
    block.places = outcome.places;
    match is_stored {
        true => {
            block.ids = BlockIds::Stored { source: source.clone(), limit: tokenizer.id_limit() }
        }
        false => block.keep_ids(ids),
    }
    Ok(block)
}

impl BlockBuilder<'_> {
    fn take(
        &mut self,
        locator: Locator,
        item: Result<Item, RecordError>,
        waiting: &mut ShortTexts,
    ) -> ControlFlow<()> {
        let mut record = match item {
            Ok(Item::Record(record)) => record,
            Ok(Item::Stored { first_token, len, untrained, id, raw_file }) => {
                self.is_stored = true;
                let label = id.map(|id| self.label(locator, id, raw_file, 1.0));
                self.block.push(locator, label, first_token, len, untrained.iter().cloned());
                return ControlFlow::Continue(());
            }
            Err(cause) => {
                self.add_short_texts(waiting)?;
                return self.note_bad(locator, cause);
            }
        };
        let Record { repaired, respellings, revisions, .. } = record;
        let (id, chance) = match self.source.names_documents && record.left_out.is_none() {
            true => self.id_and_chance(locator, &mut record, waiting)?,
            false => (None, 1.0),
        };
        let mut facts = RecordFacts {
            locator,
            id,
            chance,
            repaired,
            notes: RecordNotes { respellings, revisions, quoted: None },
        };
        if let Content::Text(text) = record.content {
            self.tokenizer.note_revisions(&[text], &mut facts.notes.revisions);
        }
        match record {
            Record { left_out: Some(reason), .. } => {
                if !revisions.is_empty() {
                    self.add_short_texts(waiting)?;
                    self.block.note_revisions(self.block.document_count(), revisions);
                }
                reason.count_in(&mut self.block.ledger);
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
                self.block.tokenizing += started.elapsed();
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
        let is_excluded = || {
            match record.content {
                Content::Ids(given) if id.is_none() => Some(DocumentId::of_tokens(given.ids)),
                _ => id,
            }
            .is_some_and(|id| self.label(locator, id, None, 0.0).is_excluded)
        };
        match chance {
            Ok(chance) => return ControlFlow::Continue((id, chance)),
            Err(_) if is_excluded() => {}
            Err(cause) => {
                self.add_short_texts(waiting)?;
                self.note_bad(locator, cause)?;
            }
        }
        ControlFlow::Continue((id, 0.0))
    }

    fn add_short_texts(&mut self, waiting: &mut ShortTexts) -> ControlFlow<()> {
        if waiting.records.is_empty() {
            return ControlFlow::Continue(());
        }
        let (started, ShortTexts { joined, records, split_special, ids: lists }) =
            (Instant::now(), &mut *waiting);
        let texts = records.iter().map(|(span, _)| &joined[span.clone()]);
        let all_facts = records.iter().map(|&(_, facts)| facts);
        let is_encoded = self.tokenizer.encode_together(texts.clone(), *split_special, lists);
        let mut own_ids = lists.iter();
        let flow = texts.zip(all_facts).enumerate().try_for_each(|(at, (text, mut facts))| {
            let quotes_nothing = |_: &_| {
                let quoted = self.tokenizer.quoted_in(text, *split_special, lists.added_in(at));
                quoted.is_ok_and(|offsets| offsets.is_empty())
            };
            let Some(own) = own_ids.next().filter(|_| is_encoded).filter(quotes_nothing) else {
                return self.add(Content::Text(text), facts);
            };
            let start = self.ids.len();
            let framed = self.tokenizer.frame(self.ids, &mut facts.notes.respellings, |ids| {
                ids.extend_from_slice(own);
                Ok(())
            });
            self.end_record(start, facts, framed.map(|_| Vec::new()))
        });
        drop(own_ids);
        waiting.clear();
        self.block.tokenizing += started.elapsed();
        flow
    }

    fn add(&mut self, content: Content, mut facts: RecordFacts) -> ControlFlow<()> {
        let (start, locator) = (self.ids.len(), facts.locator);
        let needs_engine = !matches!(content, Content::Blank | Content::Text("") | Content::Ids(_));
        if needs_engine && !self.tokenizer.has_engine() {
            let record = self.source.describe(locator, self.request.lookup(locator));
            self.block.failure = Some(tokenize::missing(&record));
            return ControlFlow::Break(());
        }
        let (split_special, notes) = (self.source.split_special_tokens(locator), &mut facts.notes);
        let untrained = match content {
            Content::Text(text) => self
                .tokenizer
                .encode_around(text, split_special, self.ids, notes)
                .map(|_| Vec::new()),
            Content::Example(example) => {
                let encoded =
                    self.tokenizer.encode_example(example, split_special, self.ids, notes);
                encoded.and_then(|it| self.source.refuse_late_example(locator).map(|()| it))
            }
            Content::Blank => {
                self.block.first_blank.get_or_insert(locator);
                self.block.note_revisions(self.block.document_count(), facts.notes.revisions);
                return self.count_record(start, facts);
            }
            Content::Ids(given) => {
                let first = self.block.document_count();
                return match self.add_ids(facts, given) {
                    Ok(()) => {
                        self.block.note_revisions(first, facts.notes.revisions);
                        self.count_record(start, facts)
                    }
                    Err(cause) => {
                        self.note_bad(locator, cause.by(facts.notes.revisions.accepting()))
                    }
                };
            }
        };
        self.end_record(start, facts, untrained)
    }

    /// A record of ids may hold several documents.
    fn add_ids(&mut self, facts: RecordFacts, given: GivenIds) -> Result<(), RecordError> {
        self.tokenizer.check_vocabulary(given.ids)?;
        for (document, untrained) in given.documents() {
            let start = self.ids.len();
            self.tokenizer.accept(document, given.takes_eos, self.ids);
            let (given_len, len) = (document.len() as u32, self.len_from(start));
            // An added EOS is trained if the token before it is.
            let extend =
                |run: Range<u32>| run.start..if run.end == given_len { len } else { run.end };
            let id = || facts.id.unwrap_or_else(|| DocumentId::of_tokens(document));
            let label = || self.label(facts.locator, id(), None, facts.chance);
            let label = self.source.names_documents.then(label);
            self.block.push(facts.locator, label, start as u64, len, untrained.map(extend));
        }
        Ok(())
    }

    /// Ends a record of one document, whose ids begin at `start`. An error is why the record is bad.
    fn end_record(
        &mut self,
        start: usize,
        mut facts: RecordFacts,
        untrained: Result<Vec<Range<u32>>, RecordError>,
    ) -> ControlFlow<()> {
        match untrained {
            Ok(runs) => {
                let first = self.block.document_count();
                self.block.push(
                    facts.locator,
                    facts.id.map(|id| self.label(facts.locator, id, None, facts.chance)),
                    start as u64,
                    self.len_from(start),
                    runs.into_iter(),
                );
                facts
                    .notes
                    .revisions
                    .note_if(facts.notes.respellings.has(Respelling::Bos), Revision::SingleBos);
                self.block.note_revisions(first, facts.notes.revisions);
                self.count_record(start, facts)
            }
            Err(cause) => {
                // `Block::narrow_ids` and `wide_ids` must have the documents' tokens and no others.
                self.ids.truncate(start);
                self.note_bad(facts.locator, cause.by(facts.notes.revisions))
            }
        }
    }

    fn label(
        &self,
        Locator { file, .. }: Locator,
        id: DocumentId,
        raw_file: Option<u32>,
        chance: f64,
    ) -> Label {
        let (steering, entry) =
            (&self.source.steering, self.source.listing.files[file as usize].entry);
        let is_excluded = steering.excludes_file(file)
            || steering.files.contains(&(file, raw_file))
            || steering.excludes_id(entry, id);
        Label {
            id,
            is_excluded,
            chance: chance * steering.keep(entry).map_or(1.0, |keep| keep.chance),
        }
    }

    /// A token that nearly every record spells is no quote. The user has added it to use it.
    fn refuse_usual_quotes(&mut self) {
        let least = LEAST_USUAL_QUOTES.max(self.block.document_count() * 9 / 10);
        if let Some((&id, &(locator, _))) = self.quoted.iter().find(|(_, it)| it.1 >= least) {
            let token = excerpt(&self.tokenizer.decode(&[id]));
            let sign =
                format_args!("like the records around it, it has the special token {token:?}");
            let _ = self.note_bad(locator, tokenize::needs_setting(sign));
        }
    }

    fn count_record(&mut self, start: usize, facts: RecordFacts) -> ControlFlow<()> {
        if let Some(id) = facts.notes.quoted
            && self.source.split_special_tokens(facts.locator).is_none()
        {
            self.quoted.entry(id).or_insert((facts.locator, 0)).1 += 1;
        }
        let Block { ledger, respellings, .. } = &mut self.block;
        ledger.repaired_records += u64::from(facts.repaired && self.ids.len() > start);
        ledger.respelled_records += u64::from(!facts.notes.respellings.is_empty());
        respellings.count(facts.notes.respellings);
        ControlFlow::Continue(())
    }

    fn note_bad(&mut self, locator: Locator, cause: RecordError) -> ControlFlow<()> {
        self.block.note_revisions(self.block.document_count(), cause.revisions);
        if self.source.steering.excludes_file(locator.file) {
            return ControlFlow::Continue(());
        }
        if cause.stops_job {
            let bad = BadRecord { locator, lookup: self.request.lookup(locator), cause };
            self.block.failure = Some(self.source.error_of(&bad));
            return ControlFlow::Break(());
        }
        self.block.ledger.bad_records += 1;
        let bad = || BadRecord { locator, lookup: self.request.lookup(locator), cause };
        self.block.first_bad.get_or_insert_with(bad);
        if self.source.stops_at_bad_records {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    /// The length of the document whose ids begin at `start`.
    fn len_from(&self, start: usize) -> u32 {
        u32::try_from(self.ids.len() - start).expect("records have a limit")
    }
}
