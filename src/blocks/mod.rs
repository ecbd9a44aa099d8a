//! From a block's name to its documents: the opened sources, the decoders and the workers.

mod block;
mod budget;
mod builder;
mod cached;
mod corpus;
mod decoders;
mod effort;
mod encoder;
mod finding;
mod first_records;
mod memory;
mod pool;
mod reader;
mod remote;
mod scan;
mod source;
pub mod tokenizer;
mod transformed;

pub use block::Block;
pub use corpus::Corpus;
pub use effort::thread_time;
pub use reader::{End, QueuedBlock, QueuedBlocks, SourceReader, blocks_ahead};
pub use scan::Scan;
pub use source::{BadRecord, FileSummary, Locator, Naming, Origin, Source, Warning};
#[cfg(any(test, fuzzing))]
pub use source::{Item, ReadBuffers, Side};
pub use transformed::DrawnTokens;
