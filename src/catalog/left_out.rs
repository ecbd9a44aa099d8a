//! The only reasons for which a file under `data` is not read.

use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LeftOutBy {
    /// Its name is that of a notice, of a tool's metadata, or of something that is no text.
    Name,
    /// It is one of a few small files beside much larger data.
    Size,
    /// The `format` setting asks for another kind of file.
    Format,
    Split,
    /// The card's configuration does not have it in this split.
    Card,
    /// It lies in the folder where Spark keeps its attempts.
    Attempt,
    /// It is a file that is read under another path.
    Link,
}

pub type LeftOutFiles = Vec<(PathBuf, LeftOutBy)>;

impl serde::Serialize for LeftOutBy {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl LeftOutBy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Name => "not-data",
            Self::Size => "note",
            Self::Format => "other-format",
            Self::Split => "other-split",
            Self::Card => "not-in-config",
            Self::Attempt => "spark-attempt",
            Self::Link => "link",
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::Name => "Named like a notice, like metadata, or like something that is no text",
            Self::Size => "Small beside the data",
            Self::Format => "Of another kind than format asks for",
            Self::Split => "Named for another split",
            Self::Card => "Not in this configuration and split of the data set's card",
            Self::Attempt => "Among Spark's attempts",
            Self::Link => "Read under another path",
        }
    }

    /// The setting that reads such files, if releases 0.1 and 0.2 read them without one.
    pub fn former_meaning(self) -> Option<&'static str> {
        match self {
            Self::Name | Self::Size | Self::Format => None,
            Self::Split => Some("split=\"all\""),
            Self::Card => Some("config=\"none\" with split=\"all\""),
            Self::Attempt | Self::Link => Some("keep_duplicates=true"),
        }
    }
}
