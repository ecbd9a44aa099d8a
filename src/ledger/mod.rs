//! The counts that account for every token.
//!
//! Over an epoch and all ranks: `tokens + repeated_tokens + added_tokens` equals those delivered plus
//! `truncated_tokens + cropped_tokens + dropped_tokens + tail_tokens`.

mod cache;
mod counts;
mod entries;
mod repeats;
mod respelling;
mod tally;
mod traffic;

pub use cache::{CacheCounters, CacheCounts};
pub use counts::Counts;
pub use entries::Ledger;
pub use repeats::Repeats;
pub use respelling::{Respelled, Respelling, RespellingCounts, Respellings};
pub use tally::{Stage, Tally, Waits};
pub use traffic::Traffic;
