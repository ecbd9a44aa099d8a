//! From a block's name to its documents: the opened sources, the decoders and the workers.

mod block;
mod budget;
mod builder;
mod decoders;
pub mod effort;
pub mod first_records;
mod memory;
mod pool;
mod reader;
pub mod remote;
mod scan;
mod source;
pub mod tokenizer;

pub use block::Block;
pub use budget::Budget;
pub use effort::Effort;
pub use pool::{Pool, Turn};
pub use reader::{End, Feed, Leftover, Queued, blocks_ahead};
pub use scan::Scan;
pub use source::{BadRecord, FileSummary, Locator, Naming, Part, Request, Source, Warning};
