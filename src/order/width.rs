//! How many of each source's shards are read side by side.

use super::phases::Phases;
use crate::frozen::{MAX_TOTAL_WIDTH, MAX_WIDTH};
use crate::job::Job;

/// The width of each of a job's sources. It follows the largest share that the source has in any phase.
pub fn widths(job: &Job) -> Vec<u64> {
    let (phases, sources) = (Phases::new(job.phase_weights()), job.source_entries().len());
    let width = |source: usize| match (job.version().slices_shards(), job.shuffle) {
        (false, _) => (MAX_TOTAL_WIDTH / sources).clamp(1, MAX_WIDTH) as u64,
        (true, true) => (phases.iter())
            .map(|phase| (job.shuffle_files * phase.weights[source]).div_ceil(phase.all_weights))
            .fold(1, u64::max),
        (true, false) => 1,
    };
    (0..sources).map(width).collect()
}
