//! A state whose fingerprint is not the reader's. Only the daemon can open the stream of another
//! version, and only it has the files to say why a state is refused.

use std::time::Duration;

use super::attaching::Plan;
use super::call::{Call, Stopwatch, out_of_turn};
use crate::error::{Error, ErrorKind, Result};
use crate::job::Fingerprint;
use crate::ring::{About, Identity, Reply, Wait, Want};

/// A refusal is not held up for longer than this by the search for its cause.
const EXPLANATION_WAIT: Duration = Duration::from_secs(10);

pub struct Loading {
    pub saved: Fingerprint,
    call: Call,
    stopwatch: Stopwatch,
    /// What the reader can say by itself, if the state is sure to be refused.
    refusal: Option<Error>,
}

impl Loading {
    pub fn begin(plan: &Plan, reading: &Identity, saved: &Fingerprint) -> Result<Self> {
        let is_comparable = saved.stream_version == reading.fingerprint.stream_version;
        let refusal = reading.fingerprint.check_state(saved, None).err().filter(|_| is_comparable);
        if let Some(refusal) = refusal.clone().filter(|_| saved.data == reading.fingerprint.data) {
            return Err(refusal);
        }
        let limit =
            plan.settings.timeout().into_iter().chain(refusal.as_ref().map(|_| EXPLANATION_WAIT));
        let stopwatch = Stopwatch::new(limit.min());
        let call = plan.call(Some(reading), Want::Resume { fingerprint: saved.clone() });
        let call = call.map_err(|cause| refusal.clone().unwrap_or(cause))?;
        Ok(Self { saved: saved.clone(), call, stopwatch, refusal })
    }

    /// The stream that the state belongs to, unless `wait` ends first.
    pub fn poll(&mut self, wait: Wait) -> Result<Option<About>> {
        match self.stopwatch.time(wait, |wait| self.call.reply(wait)) {
            Ok(None) => Ok(None),
            Ok(Some((Reply::Resumable(about), _))) => Ok(Some(*about)),
            Ok(Some(_)) => Err(out_of_turn()),
            Err(error) if error.kind() == ErrorKind::State => Err(error),
            Err(error) => Err(self.refusal.clone().unwrap_or(error)),
        }
    }
}
