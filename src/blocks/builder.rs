//! Makes a block of what its records have given.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::block::{Block, BlockIds, Label};
use super::encoder::{Encoded, FindingSink, WorkerBuffers, encode};
use super::finding::Finding;
use super::source::{BadRecord, BlockRequest, Locator, Side, Source};
use crate::format::Lookup;
use crate::job::TEXT_KEY;
use crate::record::DocumentId;
use crate::record::error::bad;
use crate::text::excerpt;
use crate::tokenize::{self, RecordNotes, Tokenizer};

/// Fewer records than this may all quote one token by chance.
const LEAST_USUAL_QUOTES: usize = 8;

pub struct BlockBuilder<'a> {
    pub block: Block,
    /// The tokens of its documents so far.
    pub tokens: u64,
    /// The first document of the record that is under way, if it has given any.
    first_of_record: Option<usize>,
    is_stored: bool,
    /// For each special token that records quote without a setting, the first of those and their number.
    quoted: BTreeMap<u32, (Locator, usize)>,
    /// The same for the texts that spell lists of messages.
    spelled: Option<(Locator, usize)>,
    source: &'a Source,
}

/// Reads and tokenizes a block. A failure is kept in the block, for the reader that reaches it.
pub fn build(
    tokenizer: &Tokenizer,
    source: &Arc<Source>,
    request: &BlockRequest,
    buffers: &mut WorkerBuffers,
) -> Block {
    let finish = |builder: BlockBuilder, Encoded { read, tokenizing }, ids: &[u32]| {
        let is_stored = builder.is_stored;
        let mut block = builder.finish(tokenizer, |locator| request.lookup(locator));
        (block.source_bytes, block.continues) = (read.stored_bytes, read.continues);
        (block.places, block.tokenizing) = (read.places, tokenizing);
        match is_stored {
            true => {
                block.ids = BlockIds::Stored { source: source.clone(), limit: tokenizer.id_limit() }
            }
            false => block.keep_ids(ids),
        }
        Ok(block)
    };
    let builder = BlockBuilder::new(source);
    let block = encode(tokenizer, source, (request, Side::Own), buffers, builder, finish);
    let block =
        block.unwrap_or_else(|failure| Block { failure: Some(failure), ..Block::default() });
    Block { _reading: request.decoder().map(|decoder| decoder as _), ..block }
}

impl FindingSink for BlockBuilder<'_> {
    /// Each caller has one kind of finding, so little of this is left there.
    #[inline(always)]
    fn take(&mut self, locator: Locator, finding: Finding) -> ControlFlow<()> {
        match finding {
            Finding::Document { len, untrained, label, values } => {
                self.first_of_record.get_or_insert(self.block.document_count());
                let label = label.map(|(id, chance)| self.label(locator, id, None, chance));
                self.check_label(locator, label)?;
                self.block.push(locator, label, self.tokens, len, untrained.into_iter());
                if let Some(values) = values.filter(|_| len > 0) {
                    self.block.set_last_values(values);
                }
                self.tokens += u64::from(len);
            }
            Finding::Sound { repaired, notes } => {
                let count = self.block.document_count();
                let first = self.first_of_record.take().unwrap_or(count);
                self.block.note_revisions(first, notes.revisions);
                self.block.ledger.repaired_records += u64::from(repaired && count > first);
                self.count_record(locator, notes);
            }
            Finding::Blank(notes) => {
                self.block.first_blank.get_or_insert(locator);
                self.block.note_revisions(self.block.document_count(), notes.revisions);
                self.count_record(locator, notes);
            }
            Finding::LeftOut(reason, revisions) => {
                self.block.note_revisions(self.block.document_count(), revisions);
                reason.count_in(&mut self.block.ledger);
            }
            Finding::NoChance(_, _, Some(id)) if self.label(locator, id, None, 0.0).is_excluded => {
            }
            Finding::Bad(cause, lookup) | Finding::NoChance(cause, lookup, _) => {
                return self.note_bad(BadRecord { locator, lookup, cause });
            }
            Finding::Stored { first_token, len, untrained, id, raw_file } => {
                self.is_stored = true;
                let label = id.map(|id| self.label(locator, id, raw_file, 1.0));
                self.check_label(locator, label)?;
                self.block.push(locator, label, first_token, len, untrained.into_iter());
            }
            Finding::Failed(failure) => {
                self.block.failure = Some(failure);
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    }
}

impl<'a> BlockBuilder<'a> {
    pub fn new(source: &'a Source) -> Self {
        let block = Block { stops_at_bad_records: source.stops_at_bad_records, ..Block::default() };
        let quoted = BTreeMap::new();
        Self {
            block,
            tokens: 0,
            first_of_record: None,
            is_stored: false,
            quoted,
            spelled: None,
            source,
        }
    }

    /// The block, which still lacks its ids.
    pub fn finish(mut self, tokenizer: &Tokenizer, lookup: impl Fn(Locator) -> Lookup) -> Block {
        // A token that nearly every record spells is no quote. The user has added it to use it.
        let least = LEAST_USUAL_QUOTES.max(self.block.document_count() * 9 / 10);
        if let Some((&id, &(locator, _))) = self.quoted.iter().find(|(_, it)| it.1 >= least) {
            let token = excerpt(&tokenizer.decode(&[id]));
            let sign =
                format_args!("like the records around it, it has the special token {token:?}");
            let cause = tokenize::needs_setting(sign);
            let _ = self.note_bad(BadRecord { locator, lookup: lookup(locator), cause });
        }
        let Some((locator, spelled)) = self.spelled else { return self.block };
        match self.source.spells_conversations(locator, spelled, self.block.document_count()) {
            Ok(true) => {
                let cause = bad!(
                    "like the texts around it, it spells a list of messages: set messages_key=\"{TEXT_KEY}\" \
                     to train on the conversations, or text_key=\"{TEXT_KEY}\" to train on that spelling"
                );
                let cause = cause.never_skipped();
                let _ = self.note_bad(BadRecord { locator, lookup: lookup(locator), cause });
            }
            Ok(false) => {}
            Err(failure) => self.block.failure = Some(failure),
        }
        self.block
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
        let chance = chance * steering.keep(entry).map_or(1.0, |keep| keep.chance);
        Label { id, is_excluded, chance }
    }

    /// Stops the job at a document that `exclude` was meant to leave out, and does not.
    #[inline(always)]
    fn check_label(&mut self, locator: Locator, label: Option<Label>) -> ControlFlow<()> {
        if let Some(Label { id, is_excluded: false, .. }) = label {
            let entry = self.source.listing.files[locator.file as usize].entry;
            if let Err(failure) = self.source.steering.check_is_not_meant(entry, id) {
                self.block.failure = Some(failure);
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    }

    fn count_record(&mut self, locator: Locator, notes: RecordNotes) {
        if let Some(id) = notes.quoted
            && self.source.split_special_tokens(locator).is_none()
        {
            self.quoted.entry(id).or_insert((locator, 0)).1 += 1;
        }
        if notes.spells_messages {
            self.spelled.get_or_insert((locator, 0)).1 += 1;
        }
        self.block.ledger.respelled_records += u64::from(!notes.respellings.is_empty());
        self.block.respellings.count(notes.respellings);
    }

    fn note_bad(&mut self, bad: BadRecord) -> ControlFlow<()> {
        self.block.note_revisions(self.block.document_count(), bad.cause.revisions);
        if self.source.steering.excludes_file(bad.locator.file) {
            return ControlFlow::Continue(());
        }
        if bad.cause.stops_job {
            self.block.failure = Some(self.source.error_of(&bad));
            return ControlFlow::Break(());
        }
        self.block.ledger.bad_records += 1;
        self.block.first_bad.get_or_insert(bad);
        if self.source.stops_at_bad_records {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}
