//! Refusing a source that a replan would start afresh, though a removed one has been reading its files.

use std::collections::HashSet;
use std::path::Path;

use serde_json::json;

use crate::blocks::Source;
use crate::catalog::Listing;
use crate::error::{Result, fail};
use crate::job::{DataEntry, Job};
use crate::state::SavedSource;
use crate::storage::{is_glob, path_of};
use crate::stream::{Stream, identity};

impl Stream {
    /// Fails if the job's source with the index `added` would repeat documents of `gone`.
    pub(super) fn check_is_new(&self, added: usize, gone: &SavedSource) -> Result<()> {
        let (source, was) = (&self.saved_sources[added], &gone.name);
        let (name, on_purpose) =
            (&source.name, format!("keep {was:?} in the job with a weight of 0"));
        if source.files == gone.files && !source.differs_in_content(gone) {
            fail!(
                State,
                "the source {name:?} would start afresh, but its files have the names and sizes of \
                 {was:?}, which has left the job. If they are the same data, put \"name\": {was:?} in its \
                 entry. If they are not, {on_purpose}"
            );
        }
        let entries = self.corpus.job.source_entries().nth(added).expect("it is of this job");
        let listing = &self.corpus.sources[added].listing;
        let former = identity::data_of(gone).and_then(|data| self.job_over(data).ok());
        // To give the same path a new name is how a user asks for a fresh start.
        let has_paths_of = |former: &Job| paths(&former.data).eq(paths(entries));
        let is_named = entries.iter().any(|entry| entry.name.is_some());
        if is_named && former.as_ref().is_some_and(has_paths_of) {
            return Ok(());
        }
        let moved = || {
            self.job_by_name(gone, entries, listing).filter(|it| !(is_named && has_paths_of(it)))
        };
        let shared = former
            .and_then(|former| shared_file(&former, listing))
            .or_else(|| shared_file(&moved()?, listing));
        if let Some(file) =
            shared.or(source.agrees_in_content(gone).then(|| &*listing.files[0].path))
        {
            fail!(
                State,
                "the source {name:?} would start afresh, but it has data of {was:?}, which has left the \
                 job, such as {}. A position cannot be carried over to other files, so documents would \
                 come twice. Keep the entry of {was:?} as it was; or to repeat them on purpose, {on_purpose}",
                file.display()
            );
        }
        Ok(())
    }

    /// A source may have moved, and a state of 0.2 has only the last part of its only source's path. So
    /// this looks for its name above the files of `listing`.
    fn job_by_name(
        &self,
        gone: &SavedSource,
        entries: &[DataEntry],
        listing: &Listing,
    ) -> Option<Job> {
        let mut above = listing.files.iter().flat_map(|file| file.path.ancestors());
        let path = above.find(|path| path.ends_with(&gone.name))?.to_str()?.to_owned();
        let data = json!(DataEntry { path: vec![path], weight: None, ..entries[0].clone() });
        let job = self.job_over(data).ok()?;
        (identity::files_digest(&job, &Source::of_job(&job).ok()?) == gone.files).then_some(job)
    }
}

fn paths(entries: &[DataEntry]) -> impl Iterator<Item = impl PartialEq> {
    entries.iter().flat_map(|entry| &entry.path).map(|path| path_of(path))
}

/// A file of `listing` that the former job has too. Paths are compared first, so that a source which
/// lies elsewhere is not listed.
fn shared_file<'a>(former: &Job, listing: &'a Listing) -> Option<&'a Path> {
    let files = || listing.files.iter().map(|file| &*file.path);
    let patterns =
        Vec::from_iter(former.data.iter().flat_map(|entry| &entry.path).map(|it| path_of(it)));
    let (globs, plain) =
        patterns.iter().map(|it| &**it).partition::<HashSet<_>, _>(|it| is_glob(it.as_os_str()));
    let may_be_shared = |file: &&Path| {
        file.ancestors()
            .chain([&*file.with_extension("")])
            .any(|above| plain.contains(above) || globs.contains(above))
            || globs.iter().any(|glob| Listing::would_take(glob, file))
    };
    let first = files().find(may_be_shared)?;
    let Ok(theirs) = Listing::of(&former.data, &listing.storage) else { return Some(first) };
    let theirs = HashSet::<_>::from_iter(theirs.files.iter().map(|file| &*file.path));
    files().find(|file| theirs.contains(file))
}
