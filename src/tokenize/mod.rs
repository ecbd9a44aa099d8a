//! Text to token ids.

mod chat;
mod config;
mod confine;
mod definition;
mod engine;
mod files;
mod hub;
mod hub_http;
mod special;
mod tokenizer;
mod vocab_merges;

pub use chat::local_templates;
pub use confine::confined;
pub use definition::Definition;
pub use engine::IdLists;
pub use engine::id as token_id;
pub use files::{parse_json, read_local};
pub use tokenizer::{Tokenizer, decode_builtin, missing, outside_vocabulary};
use tokenizer::{may_differ, refused};
pub use vocab_merges::END_OF_TEXT;
