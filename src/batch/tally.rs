//! What a slot adds to a reader's counts.

use super::{Header, Note};
use crate::ledger::Tally;

impl Tally {
    pub fn add(&mut self, header: &Header, note: Option<&Note>) {
        if let Some(note) = note {
            self.ledger += note.ledger;
            self.sources.clone_from(&note.sources);
        }
        self.delivered_tokens += header.delivered_tokens;
        self.passed_tokens += header.passed_tokens;
        self.buffered_tokens = header.buffered_tokens;
        if header.ends_epoch != 0 {
            return;
        }
        let (rows, width) = (u64::from(header.shape.rows), u64::from(header.shape.width));
        let (real_rows, tokens) = (u64::from(header.num_rows), u64::from(header.num_tokens));
        self.batches += 1;
        self.rows += real_rows;
        self.filler_rows += rows - real_rows;
        self.tokens += tokens;
        self.padding_tokens += rows * width - tokens;
        self.room += real_rows * width;
    }
}
