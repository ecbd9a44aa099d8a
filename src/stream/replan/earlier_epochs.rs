//! What sources gave before the epoch of a replan. Limits count that too, but cursors start anew in
//! each epoch.

use crate::error::{Result, fail};
use crate::job::Settings;
use crate::state::{FormerRun, SavedSource, SourceStart};

pub fn had_no_length(settings: &Settings) -> bool {
    settings.get("epoch_tokens").is_some_and(|it| it.is_null())
}

/// Notes in its `start` what the run's source with the index `at` did before `epoch`.
pub fn count(
    start: &mut SourceStart,
    run: &FormerRun,
    at: usize,
    source: &SavedSource,
    epoch: u64,
) {
    let last = run.history.replan.as_ref();
    let epochs = epoch.saturating_sub(last.map_or(0, |it| it.epoch));
    let (passes, had_short_epochs) = last
        .map_or((0, false), |it| (it.starts[at].earlier_passes, it.starts[at].had_short_epochs));
    let were_short = !had_no_length(&run.settings);
    // A run with limits has one epoch, whatever number `set_epoch` gave it.
    let were_passes = !were_short && source.weight.is_none() && !source.limits.is_set();
    start.earlier_passes = passes.saturating_add(if were_passes { epochs } else { 0 });
    start.had_short_epochs = had_short_epochs || (were_short && epochs > 0 && !source.is_idle());
}

/// Refuses a limit that the source may have passed in those epochs, with no count to show it.
pub fn check_limits((start, source): (&SourceStart, &SavedSource)) -> Result<()> {
    let (limit, cure) = match (source.limits.max_tokens, start.had_short_epochs) {
        (Some(_), false) if start.earlier_passes > 0 => ("max_tokens", "Give max_passes instead"),
        (tokens, true) if source.limits.is_set() => (
            if tokens.is_some() { "max_tokens" } else { "max_passes" },
            "Replan from a state inside epoch 0, or stop the source with a weight of 0",
        ),
        _ => return Ok(()),
    };
    fail!(
        State,
        "{limit} cannot hold for the source {:?}: it was read in earlier epochs, and a state does \
         not count the tokens of those. {cure}",
        source.name
    )
}
