//! Buckets, web servers and the hub's data sets.
//!
//! A kind of store is one file that implements [`Store`], and one line in `RemoteStores::connect`.

mod aws;
mod bucket;
mod cached_copy;
mod cloud;
mod copy;
mod file;
mod kept;
mod keys;
mod lack;
mod memory;
mod odd_keys;
mod open_store;
mod part;
mod store;
mod stores;
mod transport;
mod web;

pub use file::RemoteFile;
pub use memory::PREFETCHER_BYTES;
pub use part::Prefetched;
pub use store::{FileFacts, KeyKind, ListingPage, RangeAnswer, Store};
pub use stores::RemoteStores;
pub use web::read_range;
