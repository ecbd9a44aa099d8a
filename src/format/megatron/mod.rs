//! Megatron's `.bin` and `.idx`, and the prepared format, which adds a loss mask, ids and a
//! manifest.
//!
//! Each file's layout is written down once, for its reader and its writer.

mod index;
mod manifest;
pub mod origins;
mod pair;
pub mod untrained;

pub use index::{TokenType, write_index};
pub use manifest::{
    ListedFile, MANIFEST_NAME, MANIFEST_VERSION, Manifest, Vocabulary, WORK_FOLDER,
};

use super::refusal::ANY_FORMAT;
use super::{Family, Guess, Layout, OpenError, Probe};
use crate::job::Format;
use pair::MegatronTokens;

pub(super) const FAMILY: Family = Family {
    extensions: &["bin"],
    guess: |file| file.index.as_ref().map(|_| Guess::Unknown),
    open,
};

fn open(probe: &mut Probe) -> Result<Option<Layout>, OpenError> {
    let Some(index) = &probe.file.index else { return Ok(None) };
    if !matches!(probe.file.format, Format::Auto | Format::Megatron) {
        return Err(("a Megatron file", ANY_FORMAT).into());
    }
    Ok(Some(Layout::Tokens(Box::new(MegatronTokens::open(probe.file, index)?))))
}
