//! A state that is not plainly of the reader's stream. Only the daemon can open the stream of another
//! version or of a replan, and only it has the files to say why a state is refused.

use std::time::Duration;

use super::attaching::ReaderOptions;
use super::call::{DaemonCall, Stopwatch, out_of_turn};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Identity, Reply, Resumable, Wait, Want};
use crate::state::Saved;

/// A refusal is not held up for longer than this by the search for its cause.
const EXPLANATION_WAIT: Duration = Duration::from_secs(10);

pub struct Loading {
    pub saved: Saved,
    pub may_replan: bool,
    call: DaemonCall,
    stopwatch: Stopwatch,
    /// What the reader can say by itself, if the state is sure to be refused.
    refusal: Option<Error>,
}

impl Loading {
    pub fn begin(
        options: &ReaderOptions,
        reading: &Identity,
        saved: Saved,
        may_replan: bool,
    ) -> Result<Self> {
        let (was, is) = (&saved.fingerprint, &reading.fingerprint);
        let is_comparable = was.stream_version == is.stream_version && !may_replan;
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
        let call = options
            .call(Some(reading), Want::Resume { saved: Box::new(saved.clone()), may_replan });
        let call = call.map_err(|cause| refusal.clone().unwrap_or(cause))?;
        Ok(Self { saved, may_replan, call, stopwatch, refusal })
    }

    /// Where the state goes on, unless `wait` ends first.
    pub fn poll(&mut self, wait: Wait) -> Result<Option<Resumable>> {
        match self.stopwatch.time(wait, |wait| self.call.reply(wait)) {
            Ok(None) => Ok(None),
            Ok(Some((Reply::Resumable(resumable), _))) => Ok(Some(*resumable)),
            Ok(Some(_)) => Err(out_of_turn()),
            Err(error) if error.kind() == ErrorKind::State => Err(error),
            Err(error) => Err(self.refusal.clone().unwrap_or(error)),
        }
    }
}
