//! Text to token ids.

mod added;
mod chat;
mod class;
mod config;
mod confine;
mod controls;
mod definition;
mod digests;
mod engine;
mod error;
mod former;
mod json;
mod makers;
mod mask_tokens;
mod parts;
mod portrait;
mod restage;
mod special;
mod sums;
mod tokenizer;
mod unreached;
mod vocab_merges;

pub use chat::Jinja;
pub use class::END_OF_TEXT;
pub use config::CONFIG_FILES;
pub use confine::confined;
pub use controls::needs_setting;
pub use definition::Definition;
pub use engine::IdLists;
pub use engine::id as token_id;
pub use json::parse_json;
pub use makers::MAKERS_FILES;
pub use parts::{PartEncoder, TextPoint};
pub use portrait::Portrait;
pub use special::Frame;
pub use tokenizer::{
    ListedText, RecordNotes, Tokenizer, decode_builtin, missing, outside_vocabulary,
};

pub use unreached::Unreached;
