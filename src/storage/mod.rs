//! Bytes at a location: on a disk, in a bucket, on a web server or on the hub. Nothing here knows a
//! format.
//!
//! Every call is synchronous. The runtime and the retries stay inside this folder.

mod ahead;
mod cache;
mod environment;
mod failure;
pub mod glob;
mod handle;
mod hub;
mod local;
mod mapped;
mod network;
mod object;
mod opening;
mod path;
mod remote;
mod sequential;
mod stores;
mod version;

pub use ahead::Prefetcher;
pub use cache::{Cache, CacheEntry, CacheFolder, CacheKey, CacheWait, Claim};
pub use failure::{fatal, missing};
pub use handle::Handle;
pub use hub::HubModel;
pub use local::read_small;
pub use mapped::Mapped;
pub use object::Object;
pub use opening::open_each;
pub use path::{
    CACHE_FOLDER, FolderEntry, PathKind, Reach, is_glob, is_hidden, location_of, path_of, resolve,
};
pub use remote::Prefetched;
pub use sequential::Sequential;
pub use stores::Storage;
pub use version::Version;
