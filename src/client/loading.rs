//! A state that the daemon has been asked to go on from. Only the daemon has the files to tell whether
//! the state fits them, and why not.

use std::time::Duration;

use super::attaching::Attaching;
use super::attachment::Attachment;
use super::call::Stopwatch;
use super::options::ReaderOptions;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Identity, Wait, Want};
use crate::state::State;

/// A refusal is not held up for longer than this by the search for its cause.
const EXPLANATION_WAIT: Duration = Duration::from_secs(10);

pub struct Loading {
    pub state: State,
    pub may_replan: bool,
    attaching: Attaching,
    stopwatch: Stopwatch,
    /// What the reader can say by itself, if the state is sure to be refused.
    refusal: Option<Error>,
}

impl Loading {
    pub fn begin(
        options: &ReaderOptions,
        reading: &Identity,
        state: State,
        may_replan: bool,
    ) -> Result<Self> {
        let (was, is) = (&state.fingerprint, &reading.fingerprint);
        // Only the daemon knows whether a state may go on under another tokenizer's digest, or
        // another `overflow`.
        let is_comparable = was.stream_version == is.stream_version
            && was.tokenizer == is.tokenizer
            && was.settings.get("overflow") == is.settings.get("overflow")
            && !may_replan;
        let refusal = is.check_state(was, None).err().filter(|_| is_comparable);
        if let Some(refusal) = refusal.clone().filter(|_| was.data == is.data) {
            return Err(refusal);
        }
        let limit = options
            .settings
            .timeout()
            .into_iter()
            .chain(refusal.as_ref().map(|_| EXPLANATION_WAIT));
        let stopwatch = Stopwatch::new(limit.min());
        let want = Want::Resume { state: Box::new(state.clone()), may_replan };
        let attaching = Attaching::begin(options.clone(), Some(reading.clone()), want);
        let attaching = attaching.map_err(|cause| refusal.clone().unwrap_or(cause))?;
        Ok(Self { state, may_replan, attaching, stopwatch, refusal })
    }

    /// The ring in which the state goes on, unless `wait` ends first.
    pub fn poll(&mut self, wait: Wait) -> Result<Option<Attachment>> {
        match self.stopwatch.time(wait, |wait| self.attaching.poll(wait)) {
            Err(error) if error.kind() != ErrorKind::State => {
                Err(self.refusal.clone().unwrap_or(error))
            }
            outcome => outcome,
        }
    }
}
