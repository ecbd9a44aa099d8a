//! The Hugging Face hub: its data sets, and the small files of its models.
//!
//! The `hf-hub` crate is not used: 0.5 ignores the system's certificates and the offline setting,
//! and 1.0 brings the Xet client and aws-lc for a few small files.

mod client;
mod data_set;
mod model;
mod settings;
mod token;

pub use client::Hub;
pub use data_set::HubDataSet;
pub use model::HubModel;
