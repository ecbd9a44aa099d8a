//! Examples to token ids, with the runs of them that get no loss; see docs/internals/records.md.
//!
//! A conversation is fitted to its template's `needs`, rendered, and held to `account`. It is
//! tokenized whole, so its ids are those of transformers. The template's generation tags, or else
//! `answers`, give the text to train on, which `outlines` spares most conversations. `offsets` turns
//! that text into tokens.

mod account;
mod answers;
mod doubles;
mod encode;
mod jinja;
mod needs;
mod offsets;
mod outlines;
mod pairs;
mod pieces;
mod quotes;
mod render;
mod search;
mod sought;
mod stop;
mod template;
mod tools;

pub use jinja::Jinja;
pub use render::Chat;
