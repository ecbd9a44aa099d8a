//! Which files a job has. Every file under `data` is read once, or is left out by a rule that
//! `left_out` names, or the job is refused.
//!
//! `search` finds the files under a path, and asks `card`, `kinds` and `splits` which to take.
//! `listing` joins the paths of a source, and asks `twins` whether anything would come twice.
//! `steering` says what `exclude` and `keep` make of the documents in those files.

mod card;
mod exclusions;
mod inputs;
mod kinds;
mod left_out;
mod listing;
mod search;
mod splits;
mod steering;
mod tokenizer;
mod twins;
mod wrong_ids;

pub use exclusions::{Exclusions, IdList};
pub use inputs::Inputs;
pub use left_out::LeftOutBy;
pub use listing::{Listing, common_folder};
pub use splits::is_held_out;
pub use steering::{EntrySteering, Keep, Steering, first_files};
pub use tokenizer::{read_templates, read_tokenizer};
pub use twins::{ending, same_data};
