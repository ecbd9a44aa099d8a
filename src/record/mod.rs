//! A raw record to its text, its ids or a conversation, in the same way for every format.

mod content;
pub mod error;
pub mod example;
pub mod floats;
mod id;
pub mod ids;
pub mod jinja;
pub mod json;

pub mod forms;
pub mod parser;
pub mod python;
pub mod recipe;
mod repair;
mod revision;
pub mod rules;
mod values;

pub use content::{Content, Ids, LeftOut, Record};
pub use error::RecordError;
pub use id::DocumentId;
pub use repair::to_strict_json;
pub use revision::{Release, Revision, Revisions};
pub use rules::too_long;
pub use values::{DocumentValues, MaybeValues};
