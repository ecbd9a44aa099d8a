//! The ledger, with one entry for each thing that can happen to a record or a token.

use serde::{Deserialize, Serialize};

macro_rules! ledger {
    ($($count:ident),+ $(,)?) => {
        /// What was read, and what the settings did to it; docs/monitoring.md defines each count.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub struct Ledger {
            $(pub $count: u64),+
        }

        impl std::ops::AddAssign for Ledger {
            fn add_assign(&mut self, other: Self) {
                $(self.$count += other.$count;)+
            }
        }
    };
}

ledger!(
    documents,
    tokens,
    split_documents,
    repeated_tokens,
    transformed_documents,
    added_tokens,
    truncated_documents,
    truncated_tokens,
    cropped_documents,
    cropped_tokens,
    dropped_documents,
    dropped_tokens,
    tail_rows,
    tail_tokens,
    empty_documents,
    bad_records,
    repaired_records,
    respelled_records,
    filtered_records,
    held_out_records,
    rejected_records,
    continued_documents,
    excluded_documents,
    excluded_tokens,
    unkept_documents,
    unkept_tokens,
);
