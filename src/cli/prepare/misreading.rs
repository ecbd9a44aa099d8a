//! Whether a finished folder of an older release holds what the input gives today.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use crate::blocks::{Block, Corpus, Scan};
use crate::catalog::Inputs;
use crate::cli::progress::Progress;
use crate::error::{Result, fail};
use crate::format::megatron::Manifest;
use crate::job::{self, Job, OnError, Settings};
use crate::record::Release;

/// Fails if the release that wrote the folder `out` misread the `job`'s data.
///
/// A folder without a `reading` may be of 0.1 or of 0.2. So where the input has records that 0.1
/// read otherwise, only the folder's tokens can tell.
pub fn refuse(out: &Path, manifest: &Manifest, job: &Job, inputs: &Inputs) -> Result<()> {
    let oldest = manifest.reading.as_deref().map_or(Some(Release::V0_1), Release::named);
    let Some(oldest) = oldest.filter(|&it| it < Release::NEWEST) else { return Ok(()) };
    // The folder may have been made with either setting.
    let job = Job { on_error: OnError::Skip, ..job.clone() };
    let mut changed = 0;
    let today = digest(job, inputs, |block| changed += block.read_otherwise(oldest).count())?;
    if changed == 0 {
        return Ok(());
    }
    let data = out.to_string_lossy().into_owned();
    let settings = [("data", data.into()), ("seq_len", 1.into()), ("shuffle", false.into())];
    let settings = Settings::from_iter(settings.map(|(name, value)| (name.to_owned(), value)));
    let folder = Job::parse(&settings, &job::working_folder())?;
    let inputs = Inputs::find(&folder, inputs.storage())?;
    if digest(folder, &inputs, |_| ())? != today {
        fail!(
            Data,
            "{} was prepared by an older release, which misread {changed} of the records: remove it \
             and prepare the data again, or give --out a new folder. Until then, jobs read it as it is",
            out.display()
        );
    }
    Ok(())
}

/// A digest of the tokens and the loss of all of a job's documents. `visit` sees each block.
fn digest(job: Job, inputs: &Inputs, mut visit: impl FnMut(&Block)) -> Result<u64> {
    let corpus = Corpus::open(job, inputs)?;
    let (mut scan, mut progress) =
        (Scan::new(&corpus), Progress::new(0, corpus.sources[0].bytes()));
    let (mut digest, mut ids, mut bytes, mut tokens) = (DefaultHasher::new(), Vec::new(), 0, 0);
    while let Some(block) = scan.next(&|| true)? {
        visit(block);
        for index in 0..block.document_count() {
            ids.clear();
            block.append_ids(index, 0..block.document_len(index), &mut ids)?;
            ids.hash(&mut digest);
            block.untrained(index, 0).for_each(|run| run.hash(&mut digest));
            tokens += ids.len() as u64;
        }
        bytes += block.source_bytes;
        progress.set(bytes, tokens);
    }
    Ok(digest.finish())
}
