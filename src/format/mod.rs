//! A file to raw records; docs/formats.md says what is read.
//!
//! A family of formats is one folder, and one entry in [`FAMILIES`].

mod arrow;
mod chunk;
mod columns;
mod file;
pub mod flat;
mod groups;
mod guard;
mod layout;
pub mod megatron;
pub mod names;
mod parquet;
mod refusal;
mod text;
mod version_1;

use std::sync::{Arc, OnceLock};

use crate::record::parser::Rules;
pub use arrow::{is_beside_saved, is_cache_name};
pub use chunk::{Chunk, Decoder, Entry, LineAndColumn};
pub use file::DataFile;
pub use flat::Endings;
pub use layout::{Extent, Layout, Lookup, Records, Slicing, StoredTokens};
pub use refusal::OpenError;
use text::Head;

/// A kind of file, and how it is recognised.
struct Family {
    /// The extensions, in lower case, for which a file in a folder is taken as data.
    extensions: &'static [&'static str],
    /// What the name and the size of one of its files suggest, or `None` for any other file.
    guess: fn(&DataFile) -> Option<Guess>,
    /// Finds the file's layout, or gives `None` to pass the file on to the next family.
    open: fn(&mut Probe) -> Result<Option<Layout>, OpenError>,
}

/// The families are asked in this order. Text takes whatever is left, or says why it cannot.
const FAMILIES: [Family; 6] =
    [flat::FAMILY, megatron::FAMILY, arrow::FAMILY, refusal::FAMILY, parquet::FAMILY, text::FAMILY];

/// How a file is expected to divide, before it has been opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Guess {
    /// The file has this many blocks that can be read alone.
    Blocks(u64),
    /// The file is a shard that is decoded from its start.
    Archive,
    /// The file is a shard that may have many runs.
    Table,
    /// Only the file's content can tell.
    Unknown,
}

pub fn guess(file: &DataFile) -> Guess {
    let guess = FAMILIES.iter().find_map(|family| (family.guess)(file));
    // Opening an empty file reads nothing, so it needs no guess.
    guess.filter(|_| file.size() > 0).unwrap_or(Guess::Unknown)
}

/// What a job decides about reading all of its files.
#[derive(Clone)]
pub struct Reading {
    /// These two are as in [`Rules`].
    pub prefer_ids: bool,
    pub text_only: bool,
    /// Whether files are measured for the order of stream version 1. Records are read alike.
    pub in_version_1: bool,
    pub endings: Arc<OnceLock<Endings>>,
}

/// A file whose format is being found out.
struct Probe<'a> {
    file: &'a Arc<DataFile>,
    reading: &'a Reading,
    head: Option<Head>,
}

impl<'a> Probe<'a> {
    fn rules(&self) -> Rules<'a> {
        self.file.rules(self.reading)
    }

    /// The file's first bytes, which are read once for all families.
    fn head(&mut self) -> Result<&mut Head, OpenError> {
        let head = self.head.take().map_or_else(|| Head::read(&self.file.object), Ok)?;
        Ok(self.head.insert(head))
    }
}

/// Finds out what a file is, from its first bytes and, where they leave a choice, from its name.
pub fn open(file: &Arc<DataFile>, reading: &Reading) -> Result<Layout, OpenError> {
    let mut probe = Probe { file, reading, head: None };
    let mut answers = FAMILIES.iter().filter_map(|family| (family.open)(&mut probe).transpose());
    let layout = answers.next().expect("the last family passes nothing on")?;
    if layout.tokens().is_some() && file.recipe.settings.is_set() {
        let cure = "where, template, holdout and train_on apply when data is prepared. Give them \
                    to `batchring prepare`, or to the other entries of data alone";
        return Err(("already tokenized", cure).into());
    }
    Ok(layout)
}
