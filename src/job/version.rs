//! What differs between the versions of the stream. Nothing else asks for a version's number.

use crate::error::{Result, fail};

use serde::Serialize;

/// The edition of the rules that give a job's rows. It rises whenever equal data and settings would
/// give other rows; see docs/internals/stream.md.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct StreamVersion(u32);

impl StreamVersion {
    pub const FIRST: Self = Self(1);
    pub const NEWEST: Self = Self(2);

    pub fn new(number: u32) -> Option<Self> {
        (Self::FIRST.0..=Self::NEWEST.0).contains(&number).then_some(Self(number))
    }

    /// Fails if only a run that is resumed may have this version.
    pub fn check_starts_runs(self) -> Result<()> {
        if self.is_first() {
            fail!(
                Settings,
                "stream_version 1 starts no run: leave the setting out. A state of that version \
                 still resumes, and needs no setting"
            );
        }
        Ok(())
    }

    pub fn number(self) -> u32 {
        self.0
    }

    /// Whether it is the version that only resumes, and has none of the later features.
    pub fn is_first(self) -> bool {
        self == Self::FIRST
    }

    /// Whether the order and the fingerprint come from the listing, with shards cut into slices.
    /// Otherwise every file is opened at the start, and runs are read in groups.
    pub fn slices_shards(self) -> bool {
        self != Self::FIRST
    }

    /// Whether a window delivers the passes over a weighted source one after another.
    pub fn keeps_passes_apart(self) -> bool {
        self != Self::FIRST
    }
}
