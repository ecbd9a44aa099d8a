//! Opening again the stream that a state was saved in, to find what it had delivered.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};

use super::settle::{Settled, settle};
use crate::catalog::{Inputs, Listing};
use crate::error::{Error, ErrorKind, Result, damaged_state, error};
use crate::job::{DataEntry, FIM_OF_JOB, Job, OnError, Settings};
use crate::state::{FormerRun, Overflows, Replan, SavedBy, SavedSource};
use crate::stream::plan::no_replan;
use crate::stream::saved_steering::FormerLists;
use crate::stream::{Stream, identity};
use crate::sync::Waiter;

/// A source of the former stream, and its index in the present one if it is there.
pub type Former<'a> = (&'a SavedSource, Option<usize>);

impl Stream {
    /// Where `run` stood. Its sources are read where this stream has them, or else where they were.
    pub(super) fn settle_former(
        &self,
        inputs: &Inputs,
        saved_by: &SavedBy,
        run: &FormerRun,
        sources: &[Former],
        waiter: &dyn Waiter,
    ) -> Result<Settled> {
        let (mut entries, mut listings) = (Vec::new(), Vec::new());
        let (mut steering, mut lists) = (Vec::new(), FormerLists::new(&inputs.steering));
        let present: Vec<_> = self.corpus.job.source_entries().collect();
        for &(source, index) in sources {
            let (own, listing) = match index {
                Some(index) => (present[index].to_vec(), inputs.listings[index].clone()),
                None => self.find_removed(source)?,
            };
            // A mixture has one entry for each source. The listing has all the files regardless.
            let own = own.into_iter().take(if source.weight.is_some() { 1 } else { usize::MAX });
            entries.extend(own.map(|entry| DataEntry {
                name: None,
                weight: source.weight.clone(),
                limits: source.limits,
                ..entry
            }));
            steering.push(lists.steering(source, &listing)?);
            listings.push(listing);
        }
        let job = self.former_job(run, &entries)?;
        let inputs = Inputs { listings, steering, tokenizer: inputs.tokenizer.clone() };
        let former = Stream::open(job, &inputs, run.history.clone())?;

        let mut members = sources.iter().zip(&former.saved_sources);
        if let Some(((source, _), _)) =
            members.find(|((was, _), is)| was.files != is.files || was.differs_in_content(is))
        {
            return Err(needs_removed(source, &"they have changed"));
        }
        self.check_tokenizer(saved_by, &run.tokenizer, || Ok(former.corpus.tokenizer.clone()))?;
        self.check_tokenizer_stays(&former)?;
        let is_read_anew = former.splits_otherwise(sources.iter().map(|source| source.0));
        let found = former.find_position(
            saved_by,
            is_read_anew,
            &run.history,
            &run.position,
            false,
            waiter,
        )?;
        settle(&former, found, waiter)
    }

    pub(super) fn former_job(&self, run: &FormerRun, entries: &[DataEntry]) -> Result<Job> {
        let mut settings = self.settings_without_fim();
        settings.extend(run.settings.clone());
        let overflows = Overflows::read(&run.settings)
            .ok_or_else(|| damaged_state(&"its overflow is unknown"))?;
        let entry = |(at, entry): (usize, &DataEntry)| DataEntry {
            overflow: Some(overflows.of_entry(at)),
            fim_rate: None,
            ..entry.clone()
        };
        settings["data"] = json!(Vec::from_iter(entries.iter().enumerate().map(entry)));
        settings.remove("overflow");
        let job = Job::parse(&settings, Path::new("/")).map_err(|cause| damaged_state(&cause))?;
        // A window that gave rows had no bad record or long example, or got past it.
        Ok(Job { on_error: OnError::Skip, cuts_examples: true, ..job })
    }

    /// The starts of a run that has had no replan. They depend on all its sources, even the idle
    /// ones.
    pub(super) fn first_starts(&self, run: &FormerRun, sources: &[Former]) -> Result<Replan> {
        let entry = |(source, _): &Former| DataEntry {
            name: None,
            weight: source.weight.clone(),
            limits: source.limits,
            ..self.corpus.job.data[0].clone()
        };
        let job = self.former_job(run, &Vec::from_iter(sources.iter().map(entry)))?;
        Ok(no_replan(&job, 0))
    }

    /// This stream's job, over other `data`.
    pub(super) fn job_over(&self, data: Value) -> Result<Job> {
        let mut settings = self.settings_without_fim();
        settings["data"] = data;
        Job::parse(&settings, Path::new("/"))
    }

    /// A former source has its own in its steering.
    fn settings_without_fim(&self) -> Settings {
        let mut settings = self.corpus.job.to_settings();
        settings.retain(|name, _| !FIM_OF_JOB.contains(&name.as_str()));
        settings
    }

    fn find_removed(&self, source: &SavedSource) -> Result<(Vec<DataEntry>, Arc<Listing>)> {
        let Some(data) = identity::data_of(source) else {
            return Err(needs_removed(source, &"the state does not say where they are"));
        };
        let storage = &self.corpus.sources[0].listing.storage;
        let found =
            self.job_over(data).and_then(|job| Ok((Listing::of(&job.data, storage)?, job.data)));
        let (listing, entries) = found.map_err(|cause| match cause.kind() {
            ErrorKind::Network => cause,
            _ => needs_removed(source, &cause),
        })?;
        Ok((entries, Arc::new(listing)))
    }
}

impl FormerRun {
    /// The run without the sources that `is_left_out`. They must have had no part in its windows.
    pub(super) fn without(&self, is_left_out: &[bool]) -> Self {
        fn retain<T>(items: &mut Vec<T>, is_left_out: &[bool]) {
            let mut is_left_out = is_left_out.iter();
            items.retain(|_| is_left_out.next() != Some(&true));
        }
        let mut run = self.clone();
        retain(&mut run.position.window.sources, is_left_out);
        if let Some(mut overflows) = Overflows::read(&run.settings).filter(|it| it.0.len() > 1) {
            retain(&mut overflows.0, is_left_out);
            overflows.write(&mut run.settings);
        }
        if let Some(Replan { starts, .. }) = &mut run.history.replan {
            retain(starts, is_left_out);
        }
        run
    }
}

fn needs_removed(source: &SavedSource, cause: &dyn std::fmt::Display) -> Error {
    error!(
        State,
        "the source {:?} is not in this job, but its files are needed once more, to tell which \
         documents shared rows with them, and {cause}. Keep its entry, with the files as they were \
         and a weight of 0, for this replan. The next can remove it without its files",
        source.name
    )
}
