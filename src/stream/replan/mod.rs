//! Going on from a state under another plan; docs/stream.md specifies it.
//!
//! `roster` pairs the state's sources with the job's, and `unnamed` guesses them where the state has
//! no roster. `former` opens the state's own stream again, and `settle` finds there what each source
//! still owes, its `backlog`. The `record` of that is all that later windows and states need.

mod backlog;
mod former;
mod record;
pub(super) mod roster;
mod settle;
mod unnamed;

pub(super) use backlog::Owed;
pub use record::Replan;

use super::Stream;
use crate::catalog::Inputs;
use crate::error::{Error, Result, damaged_state, error, fail};
use crate::job::DataEntry;
use crate::order::widths;
use crate::state::{Fingerprint, Position, Saved, WindowStart};
use crate::sync::Waiter;
use former::Former;
use record::{Absent, Bookmark, LeftAt, Run};
use roster::Member;
use settle::Settled;

/// Where a state goes on.
#[derive(Clone)]
pub struct Continuation {
    /// The text of the last [`Replan`], if there has been one.
    pub replan: Option<String>,
    pub position: Position,
    pub warnings: Vec<String>,
}

impl Continuation {
    /// Under the job that saved the state.
    pub fn unchanged(saved: &Saved) -> Self {
        Self {
            replan: saved.replan.clone(),
            position: saved.position.clone(),
            warnings: Vec::new(),
        }
    }
}

impl Stream {
    /// Where a state goes on under this stream's job, which need not be the one that saved it.
    pub fn replan(
        &self,
        inputs: &Inputs,
        saved: &Saved,
        waiter: &dyn Waiter,
    ) -> Result<Continuation> {
        let count = saved.position.window.sources.len();
        if count == 0 || !saved.position.is_plausible(count, u32::MAX) {
            return Err(damaged_state(&"its position is impossible"));
        }
        let (named, present) = (roster::of_state(saved)?, self.members());
        let keeps_names = |known: &Vec<Member>| {
            let pairs = roster::pair(&Vec::from_iter(known), &present);
            pairs.is_ok_and(|pairs| pairs.into_iter().eq((0..count).map(Some)))
        };
        if named.as_ref().is_none_or(keeps_names) && self.check_state(saved).is_ok() {
            return Ok(Continuation::unchanged(saved));
        }
        self.check_replannable(&saved.fingerprint, &saved.position)?;
        let known = named.map_or_else(|| unnamed::guess(saved, self), Ok)?;
        let mut replan =
            saved.replan.as_deref().map(|text| Replan::parse(text, count)).transpose()?;
        let absent = replan.as_mut().map(|it| std::mem::take(&mut it.absent)).unwrap_or_default();
        let Fingerprint { settings, tokenizer, .. } = saved.fingerprint.clone();
        let run = Run { settings, tokenizer, position: saved.position.clone(), replan };

        let everyone: Vec<_> = known.iter().chain(absent.iter().map(|it| &it.member)).collect();
        let pairs = roster::pair(&everyone, &present)?;
        let index_now = |at: usize| pairs.iter().position(|&pair| pair == Some(at));
        let sources: Vec<_> =
            known.iter().enumerate().map(|(at, member)| (member, index_now(at))).collect();
        let (settled, left_at) = self.settle_run(inputs, run, &sources, waiter)?;
        let left_at = left_at.into_iter().chain(absent.iter().map(|it| Some(it.left_at.clone())));

        let epoch = settled.window.epoch;
        let mut replan = Replan {
            epoch,
            step: saved.position.step,
            window: settled.window.index % WindowStart::AFTER_REPLAN
                + WindowStart::AFTER_REPLAN
                + 1,
            clock: settled.clock,
            epoch_tokens: settled.epoch_tokens,
            bookmarks: (widths(&self.corpus.job).into_iter().enumerate())
                .map(|(at, width)| Bookmark::fresh(&self.corpus.job, at, width, epoch))
                .collect(),
            absent: Vec::new(),
        };
        for (at, (&member, left_at)) in everyone.iter().zip(left_at).enumerate() {
            let Some(left_at) = left_at else { continue };
            let Some(index) = index_now(at) else {
                replan.absent.push(Absent { member: member.clone(), left_at });
                continue;
            };
            replan.bookmarks[index] = match left_at {
                LeftAt::Bookmark(bookmark) => bookmark,
                LeftAt::Run(run) => self
                    .settle_former(inputs, &run, &[(member, Some(index))], waiter)?
                    .bookmarks
                    .remove(0),
            };
        }
        let added = present.iter().zip(&pairs).filter(|(_, pair)| pair.is_none());
        let warnings =
            added.filter_map(|(member, _)| renaming_warning(member, &replan.absent)).collect();
        Ok(match (replan.clock, epoch, replan.step) {
            (0, 0, 0) => Continuation {
                replan: None,
                position: Position::of_epoch(0, present.len()),
                warnings,
            },
            _ => Continuation {
                replan: Some(replan.to_text()),
                position: replan.position(),
                warnings,
            },
        })
    }

    fn check_replannable(&self, saved: &Fingerprint, position: &Position) -> Result<()> {
        let changes = self.fingerprint.changes_of_order(saved);
        if !changes.is_empty() {
            fail!(
                State,
                "the state cannot be replanned, as its positions lie in another order of the documents: \
                 {}. Restore that, or start without the state",
                changes.join("; ")
            );
        }
        if position.micro_step > 0 {
            fail!(
                State,
                "the state was saved inside a step, whose ranks may have had different rows: replan \
                 from one that was saved when batch.ends_step was true"
            );
        }
        Ok(())
    }

    /// Also gives where each source has got to, unless it has delivered nothing.
    fn settle_run(
        &self,
        inputs: &Inputs,
        run: Run,
        sources: &[Former],
        waiter: &dyn Waiter,
    ) -> Result<(Settled, Vec<Option<LeftAt>>)> {
        let begun = |bookmark: Bookmark| bookmark.has_begun().then_some(LeftAt::Bookmark(bookmark));
        if let [(Member { weight: None, .. }, None)] = sources {
            return Ok((self.estimate(inputs, &run)?, vec![Some(LeftAt::Run(Box::new(run)))]));
        }
        let run = match run.replan {
            Some(_) => run,
            None => Run { replan: Some(self.first_bookmarks(&run, sources)?), ..run },
        };
        let is_left_out: Vec<_> =
            sources.iter().map(|(member, index)| index.is_none() && member.is_idle()).collect();
        let read: Vec<_> =
            sources.iter().zip(&is_left_out).filter(|(_, out)| !**out).map(|(&it, _)| it).collect();
        let mut settled = self.settle_former(inputs, &run.without(&is_left_out), &read, waiter)?;
        let mut bookmarks = std::mem::take(&mut settled.bookmarks).into_iter();
        let unmoved = run.replan.as_ref().filter(|_| settled.window.follows_replan());
        let left_at = is_left_out.iter().enumerate().map(|(at, &is_left_out)| match is_left_out {
            true => unmoved.map(|replan| replan.bookmarks[at].clone()),
            false => bookmarks.next(),
        });
        let left_at = left_at.map(|bookmark| bookmark.and_then(begun)).collect();
        Ok((settled, left_at))
    }

    /// Where a run stood whose only source is gone. Its rows in the last window count as full.
    fn estimate(&self, inputs: &Inputs, run: &Run) -> Result<Settled> {
        let for_text = || {
            crate::blocks::tokenizer::for_sources(inputs.tokenizer.as_ref(), &self.corpus.job, &[])
        };
        if run.tokenizer != self.corpus.tokenizer.digest() && run.tokenizer != for_text()?.digest()
        {
            return Err(other_tokenizer());
        }
        let job =
            self.former_job(run, &[DataEntry { weight: None, ..self.corpus.job.data[0].clone() }])?;
        let (window, none) = (run.position.window.clone(), Replan::none(&self.corpus.job));
        let (baseline, epoch_tokens) = run.replan.as_ref().unwrap_or(&none).baseline(&job, &window);
        let in_window =
            run.position.row.saturating_mul(job.seq_len.into()).min(Position::MAX_COUNT / 2);
        let given = window.sources[0].tokens.saturating_sub(baseline.tokens[0]) + in_window;
        Ok(Settled {
            window,
            clock: baseline.clock + given,
            epoch_tokens: epoch_tokens + given,
            bookmarks: Vec::new(),
        })
    }
}

/// A new source that looks like one that has left is probably that one, moved and renamed.
fn renaming_warning(added: &Member, absent: &[Absent]) -> Option<String> {
    let (name, was) =
        (&added.name, &absent.iter().find(|it| it.member.files == added.files)?.member.name);
    Some(format!(
        "the source {name:?} starts afresh, but its files have the names and sizes of {was:?}, which has \
         left the job. If they are the same data, replan again with \"name\": {was:?} in its entry"
    ))
}

fn other_tokenizer() -> Error {
    error!(
        State,
        "the state cannot be replanned, as the tokenizer differs (its files, eos, pad_id, \
         split_special_tokens, chat_template or train_on), and its positions count the old one's tokens. \
         Restore that, or start without the state"
    )
}
