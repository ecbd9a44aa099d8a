//! The counts of one reading of the data, as `prepare` stores them and `inspect` shows them.

use serde::{Deserialize, Serialize};

use super::Ledger;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub documents: u64,
    pub tokens: u64,
    pub empty_documents: u64,
    pub bad_records: u64,
    pub repaired_records: u64,
}

impl Counts {
    /// A block's records that gave no document, or were changed.
    pub fn of_records(ledger: &Ledger) -> Self {
        let &Ledger { empty_documents, bad_records, repaired_records, .. } = ledger;
        Self { documents: 0, tokens: 0, empty_documents, bad_records, repaired_records }
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.documents += other.documents;
        self.tokens += other.tokens;
        self.empty_documents += other.empty_documents;
        self.bad_records += other.bad_records;
        self.repaired_records += other.repaired_records;
    }
}
