//! Examples to token ids, with the runs of them that get no loss; see docs/conversations.md.
//!
//! A conversation is fitted to its template's `needs`, rendered, and searched for `omissions`. It is
//! tokenized whole, so its ids are those of transformers. The template's generation tags, or else
//! `answers`, give the text to train on, and `offsets` turns that into tokens.

mod answers;
mod encode;
mod jinja;
mod needs;
mod offsets;
mod omissions;
mod quotes;
mod render;
mod stop;
mod template;

pub use jinja::Jinja;
pub use render::Chat;
