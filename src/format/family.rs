//! What a family of formats gives, so that its files can be recognised.

use std::sync::Arc;

use super::file::{DataFile, Reading};
use super::layout::Layout;
use super::refusal::OpenError;
use super::text::Head;
use crate::record::rules::Rules;

/// A kind of file, and how it is recognised.
pub struct Family {
    /// The extensions, in lower case, for which a file in a folder is taken as data.
    pub extensions: &'static [&'static str],
    /// What the name and the size of one of its files suggest, or `None` for any other file.
    pub guess: fn(&DataFile) -> Option<Guess>,
    /// Finds the file's layout, or gives `None` to pass the file on to the next family.
    pub open: fn(&mut Probe) -> Result<Option<Layout>, OpenError>,
}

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

/// A file whose format is being found out.
pub struct Probe<'a> {
    pub file: &'a Arc<DataFile>,
    pub reading: &'a Reading,
    pub head: Option<Head>,
}

impl<'a> Probe<'a> {
    pub fn rules(&self) -> Rules<'a> {
        self.file.rules(self.reading)
    }

    /// The file's first bytes, which are read once for all families.
    pub fn head(&mut self) -> Result<&mut Head, OpenError> {
        let head = self.head.take().map_or_else(|| Head::read(&self.file.object), Ok)?;
        Ok(self.head.insert(head))
    }
}
