//! A file to raw records.

pub mod chunk;
pub mod layout;
pub mod megatron;
pub mod names;
pub mod parquet;
mod sniff;
pub mod text;
