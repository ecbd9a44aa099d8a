//! Where a saved position goes on, once its window has been found to hold what it held.
//!
//! A position counts documents and rows, so it means the same only over the same documents. If the
//! files have changed, the state is refused. If this release reads them otherwise than the one that
//! saved it, the window starts again: that repeats some rows, and loses no document.

use std::sync::Arc;

use super::misread::OlderReading;
use super::windows::{PromisedWindow, Stream};
use crate::error::{Error, ErrorKind, Result, fail};
use crate::job::Packing;
use crate::ledger::Repeats;
use crate::record::Release;
use crate::state::{History, Position, SavedBy, SavedSource, SourceCursor, State};
use crate::sync::Waiter;

/// Where a state goes on.
#[derive(Clone)]
pub struct Continuation {
    pub history: History,
    pub position: Position,
    /// It is set if the window starts again.
    pub repeats: Option<Repeats>,
    /// What the user should hear of a replan.
    pub warning: Option<String>,
    /// The position's window, if it has been built. Holding it keeps it for the reader.
    pub window: Option<PromisedWindow>,
}

impl Continuation {
    pub fn at(history: History, position: Position) -> Self {
        Self { history, position, repeats: None, warning: None, window: None }
    }
}

impl Stream {
    /// Where a state goes on in this stream, which must have the state's history.
    pub fn resume(self: &Arc<Self>, state: &State, waiter: &dyn Waiter) -> Result<Continuation> {
        self.check_state(state)?;
        let is_read_anew = self.splits_otherwise(state.sources.iter());
        let State { saved_by, history, position, .. } = state;
        self.find_position(
            saved_by,
            is_read_anew,
            history,
            position,
            self.sets_overflow(state)?,
            waiter,
        )
    }

    /// Whether a state that `found` resumes is to be replanned instead. Where a new `overflow` would
    /// start the window again, a replan repeats nothing.
    pub fn is_better_replanned(&self, state: &State, found: &Continuation) -> Result<bool> {
        let is_between_steps = state.position.micro_step == 0;
        Ok(found.repeats.is_some() && is_between_steps && self.sets_overflow(state)?)
    }

    /// Whether the `saved` sources, which are this stream's, had another `split_special_tokens`.
    pub(super) fn splits_otherwise<'a>(
        &self,
        saved: impl Iterator<Item = &'a SavedSource>,
    ) -> bool {
        let mut sources = saved.zip(&self.saved_sources);
        sources.any(|(was, is)| was.split_special_tokens != is.split_special_tokens)
    }

    /// `is_read_anew` says that a setting has changed how records are read, as a release may.
    pub(super) fn find_position(
        self: &Arc<Self>,
        saved_by: &SavedBy,
        is_read_anew: bool,
        history: &History,
        saved: &Position,
        sets_overflow: bool,
        waiter: &dyn Waiter,
    ) -> Result<Continuation> {
        let (history, position) = (history.clone(), saved.clone());
        let mut found = Continuation::at(history, position);

        let is_cut_otherwise = |found: &mut Continuation| {
            Ok::<_, Error>(sets_overflow && self.is_cut_otherwise(found, waiter)?)
        };
        let is_read_alike = *saved_by == SavedBy::this_release() && !is_read_anew;
        let starts_again = match (saved_by, saved.digest) {
            _ if !saved.is_inside_epoch() => return Ok(found),
            (SavedBy::Later(_), None) => return Ok(found),
            (SavedBy::Later(_), _) if is_read_alike && is_cut_otherwise(&mut found)? => {
                has_delivered(saved)
            }
            (SavedBy::Later(_), Some(digest)) => {
                self.differs(digest, is_read_alike, &mut found, waiter)?
            }
            (older, _) => {
                self.was_misread(older.release(), &mut found, waiter)?
                    || (has_delivered(saved) && is_cut_otherwise(&mut found)?)
            }
        };
        if starts_again {
            let position = &mut found.position;
            (position.row, position.micro_step, position.window.carried) = (0, 0, 0);
            position.digest = None;

            let gone_back = |(was, is): (&SourceCursor, &SourceCursor)| {
                was.document.saturating_sub(is.document) + is.backlog.saturating_sub(was.backlog)
            };
            let documents =
                saved.window.sources.iter().zip(&position.window.sources).map(gone_back).sum();
            found.repeats = Some(Repeats { rows: saved.row, documents });
        }
        self.enter(&mut found, waiter).map(|()| found)
    }

    /// Builds the window, and gives its digest to the position. A window that cannot be built has
    /// none, and its reader gets the error with its next batch.
    pub fn enter(self: &Arc<Self>, found: &mut Continuation, waiter: &dyn Waiter) -> Result<()> {
        if found.position.is_inside_epoch() {
            let window = found.window.insert(self.window(&found.position.window)).wait(waiter)?;
            found.position.digest = match window {
                Ok(window) => Some(window.digest),
                Err(error) if error.kind() == ErrorKind::State => return Err(error.clone()),
                Err(_) => None,
            };
        }
        Ok(())
    }

    /// Whether an `overflow` that has been set since the state was saved changes its window.
    fn is_cut_otherwise(
        self: &Arc<Self>,
        found: &mut Continuation,
        waiter: &dyn Waiter,
    ) -> Result<bool> {
        let Position { window: start, digest, .. } = &found.position;
        match found.window.insert(self.window(start)).wait(waiter)? {
            Ok(window) => Ok(window.differs_from_auto && Some(window.digest) != *digest),
            // The document that two windows share may have been cut short or dropped.
            Err(error) if error.kind() == ErrorKind::State => Ok(start.carried > 0),
            Err(error) => Err(error.clone()),
        }
    }

    /// Whether an older release read anything otherwise that the position depends on.
    fn was_misread(
        self: &Arc<Self>,
        release: Release,
        found: &mut Continuation,
        waiter: &dyn Waiter,
    ) -> Result<bool> {
        if release == Release::NEWEST {
            return Ok(false);
        }
        let (older, position) =
            (OlderReading { plan: &self.plan, release, waiter }, &mut found.position);
        if older.renumber(&mut position.window)? {
            return Ok(true);
        }
        let has_delivered = has_delivered(position);
        let shares_document =
            position.window.carried > 0 && self.corpus.job.packing == Packing::Concat;
        match found.window.insert(self.window(&position.window)).wait(waiter)? {
            Ok(window) => Ok(has_delivered && older.differs_in(window, &position.window)?),
            // The document that two windows share may have become too short for that.
            Err(error) if error.kind() == ErrorKind::State && shares_document => Ok(true),
            Err(error) if has_delivered => Err(error.clone()),
            Err(_) => Ok(false),
        }
    }

    /// Whether the window lacks the digest that a state has. If so, any cursor may count other
    /// documents, so each goes back to the start of its block and forgets its backlog.
    fn differs(
        self: &Arc<Self>,
        digest: u64,
        is_read_alike: bool,
        found: &mut Continuation,
        waiter: &dyn Waiter,
    ) -> Result<bool> {
        let start = &mut found.position.window;
        match found.window.insert(self.window(start)).wait(waiter)? {
            Ok(window) if window.digest == digest => return Ok(false),
            Err(error) if error.kind() != ErrorKind::State => return Err(error.clone()),
            _ => {}
        }
        if is_read_alike {
            fail!(
                State,
                "the files have the names and sizes that they had when the state was saved, but other \
                 documents lie at its position, so it means nothing in them. Restore the files, or \
                 start without the state"
            );
        }
        for source in 0..start.sources.len() {
            start.sources[source].backlog = self.plan.backlog(source, start).len();
            start.sources[source].document = 0;
        }
        Ok(true)
    }
}

/// Whether any of the position's window has been delivered.
fn has_delivered(position: &Position) -> bool {
    position.row > 0 || position.micro_step > 0 || position.window.carried > 0
}
