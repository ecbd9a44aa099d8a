//! What the cache asks of a source. Every machine gives the same answers, whatever it has opened.

use std::sync::Arc;

use super::Source;
use crate::format::{self, Guess, Layout, Reading};
use crate::record::rules::Syntax;

impl Source {
    /// The number of blocks that can be read alone.
    pub fn blocks_alone(&self) -> u64 {
        self.first_blocks[self.file_count()]
    }

    /// About the stored size of one of those, unless it has stored documents.
    pub fn raw_block_bytes(&self, number: u64) -> Option<u64> {
        let at = self.file_of(number);
        let blocks = self.first_blocks[at + 1] - self.first_blocks[at];
        self.layouts.stored_tokens(at).is_none().then(|| self.listing.files[at].size() / blocks)
    }

    /// Whether a shard's name, or the look at the start, says that it is a table.
    pub fn is_table(&self, file: u32) -> bool {
        match self.layouts.known(file as usize) {
            Some(layout) => layout.records().is_some_and(|it| it.syntax() == Syntax::Value),
            None => format::guess(&self.listing.files[file as usize]) == Guess::Table,
        }
    }

    /// Opens a file if need be.
    pub fn layout(&self, file: u32) -> Option<Arc<Layout>> {
        self.layouts.get(file as usize).ok()
    }

    /// What was settled at its opening about the reading of one entry's files. Settings that are no part of
    /// a key may decide that, as may other files. Every field is named, so that no new one is forgotten.
    pub fn reading_facts(&self, entry: usize) -> String {
        let Self {
            stops_at_bad_records,
            names_lines,
            names_documents,
            has_new_holdout,
            // These count below, file by file, or in the name of a stretch.
            layouts: _,
            steering: _,
            listing: _,
            first_blocks: _,
            division: _,
            // No stretch has anything of these.
            first_documents: _,
            stored_ids: _,
            decoders: _,
        } = self;
        // The tokenizer counts by itself, and decides the endings.
        let Reading { prefer_ids, text_only, wants_pairs, in_version_1, endings: _, keeps, values } =
            &self.layouts.reading;
        let has_expression = keeps.get(entry).is_some_and(Option::is_some);
        let keep = self.steering.keep(entry).filter(|_| has_expression).map(|it| &it.text);
        let values = values.get(entry).and_then(Option::as_ref);
        let values = values.map(|(rules, _)| (&rules.carry, &rules.loss_weight));
        let guessed = self.layouts.guessed.map(|(_, syntax)| syntax as u8);
        let settled =
            (stops_at_bad_records, names_lines, names_documents, has_new_holdout, guessed);
        format!("{:?}", (prefer_ids, text_only, wants_pairs, in_version_1, keep, values, settled))
    }

    /// Which side of a file's hold-out the job reads, if it has one.
    pub fn reads_validation(&self, file: u32) -> Option<bool> {
        self.listing.files[file as usize].recipe.settings.holdout.map(|it| it.keeps_validation)
    }
}
