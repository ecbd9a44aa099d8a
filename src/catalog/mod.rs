//! Which files a job has: the listing of each source, and the cards and splits of data sets.

mod data_set;
mod inputs;
mod listing;
mod tokenizer;

pub use inputs::Inputs;
pub use listing::{Listing, common_folder};
pub use tokenizer::{read_templates, read_tokenizer};
