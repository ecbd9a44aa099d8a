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
    /// These four are written only if they are not 0, so that other manifests keep their form.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub filtered_records: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub held_out_records: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub rejected_records: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub excluded_documents: u64,
}

impl Counts {
    /// A block's records that gave no document, or were changed.
    pub fn of_records(ledger: &Ledger) -> Self {
        Self {
            documents: 0,
            tokens: 0,
            empty_documents: ledger.empty_documents,
            bad_records: ledger.bad_records,
            repaired_records: ledger.repaired_records,
            filtered_records: ledger.filtered_records,
            held_out_records: ledger.held_out_records,
            rejected_records: ledger.rejected_records,
            excluded_documents: 0,
        }
    }

    pub fn each_mut(&mut self) -> [&mut u64; 9] {
        [
            &mut self.documents,
            &mut self.tokens,
            &mut self.empty_documents,
            &mut self.bad_records,
            &mut self.repaired_records,
            &mut self.filtered_records,
            &mut self.held_out_records,
            &mut self.rejected_records,
            &mut self.excluded_documents,
        ]
    }

    /// Why a source has given no tokens, if the reason is that sound records were left out.
    pub fn left_out_cause(&self) -> Option<String> {
        let causes = [
            (self.filtered_records, "filtered out by where"),
            (self.held_out_records, "in the other split of holdout"),
            (self.rejected_records, "labelled as bad answers"),
            (self.excluded_documents, "excluded"),
        ];
        let causes = causes.iter().filter(|(records, _)| *records > 0);
        let causes: Vec<_> = causes.map(|(records, cause)| format!("{records} {cause}")).collect();
        (!causes.is_empty())
            .then(|| format!("its records are left out ({}) or have no tokens", causes.join(", ")))
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, mut other: Self) {
        self.each_mut().into_iter().zip(other.each_mut()).for_each(|(sum, more)| *sum += *more);
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}
