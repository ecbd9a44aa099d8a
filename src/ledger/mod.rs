//! The counts that account for every token.
//!
//! Over an epoch and all ranks: `tokens + repeated_tokens` equals the tokens delivered plus
//! `truncated_tokens + cropped_tokens + dropped_tokens + tail_tokens`.

#[cfg(feature = "daemon")]
mod counts;
#[cfg(feature = "daemon")]
mod respelling;
mod tally;
mod traffic;

use serde::{Deserialize, Serialize};

#[cfg(feature = "daemon")]
pub use counts::Counts;
#[cfg(feature = "daemon")]
pub use respelling::{Respelled, Respelling, RespellingCounts, Respellings};
pub use tally::{Stage, Tally, Waits};
pub use traffic::Traffic;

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
);
