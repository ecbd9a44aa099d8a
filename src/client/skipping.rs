//! Steps that the daemon has been asked to pass over. Only it can tell where steps of tokens end.

use super::attaching::Attaching;
use super::attachment::Attachment;
use super::call::Stopwatch;
use super::options::ReaderOptions;
use crate::error::Result;
use crate::protocol::{Identity, Wait, Want};
use crate::state::Position;

pub struct Skipping {
    pub from: Position,
    pub steps: u64,
    attaching: Attaching,
    stopwatch: Stopwatch,
}

impl Skipping {
    pub fn begin(
        options: &ReaderOptions,
        reading: &Identity,
        from: Position,
        steps: u64,
    ) -> Result<Self> {
        let want = Want::Skip { from: from.clone(), steps };
        let attaching = Attaching::begin(options.clone(), Some(reading.clone()), want)?;
        Ok(Self { from, steps, attaching, stopwatch: Stopwatch::new(options.settings.timeout()) })
    }

    /// The ring that starts after the steps, unless `wait` ends first.
    pub fn poll(&mut self, wait: Wait) -> Result<Option<Attachment>> {
        self.stopwatch.time(wait, |wait| self.attaching.poll(wait))
    }
}
