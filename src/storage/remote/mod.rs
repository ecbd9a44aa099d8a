//! Buckets, web servers and the hub's data sets.
//!
//! A kind of store is one file that implements [`Store`], and one line in `RemoteStores::connect`.

mod aws;
mod bucket;
mod copy;
mod file;
mod keys;
mod memory;
mod open_store;
mod part;
mod store;
mod stores;
mod web;

pub use file::RemoteFile;
pub use memory::PREFETCHER_BYTES;
pub use part::Prefetched;
pub use store::{FileFacts, KeyKind, ListingPage, RangeAnswer, Store};
pub use stores::RemoteStores;
pub use web::read_range;
