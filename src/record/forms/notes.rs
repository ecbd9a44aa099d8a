//! What is noted of an example while it is rewritten.

use crate::ledger::{Respelling, Respellings};
use crate::record::revision::Revisions;

#[derive(Default)]
pub struct Notes {
    pub respellings: Respellings,
    pub revisions: Revisions,
}

impl Notes {
    pub fn note(&mut self, kind: Respelling) {
        self.respellings.note(kind);
    }

    pub fn note_if(&mut self, is_met: bool, kind: Respelling) {
        self.respellings.note_if(is_met, kind);
    }
}
