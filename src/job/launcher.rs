//! A process's place in a distributed run, as its launcher announced it.

use super::Settings;
use crate::error::{Result, error, fail};

/// The variables for rank and world size, innermost launcher first: torchrun may run under srun.
/// `SLURM_NTASKS` is not among them, because a batch script that runs one process has it too.
const LAUNCHERS: [[&str; 2]; 2] =
    [["RANK", "WORLD_SIZE"], ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"]];

/// A rank and a world size.
pub type Place = [u64; 2];

/// Completes `rank` and `world_size` from `known`, or else from the environment.
///
/// If one of them is given and differs from the launcher's, the launcher's ranks are not the
/// data-parallel ones, and nothing is filled in.
pub fn fill_in_place(settings: &mut Settings, known: Option<Place>) -> Result<()> {
    const NAMES: [&str; 2] = ["rank", "world_size"];
    let given = NAMES.map(|name| settings.get(name).filter(|value| !value.is_null()));
    if given.iter().all(Option::is_some) {
        return Ok(());
    }
    let Some(place) = known.map_or_else(from_environment, |place| Ok(Some(place)))? else {
        return Ok(());
    };
    if given.iter().zip(place).any(|(given, announced)| given.is_some_and(|it| *it != announced)) {
        return Ok(());
    }
    if settings.get("cp_size").and_then(|size| size.as_u64()).is_some_and(|size| size > 1) {
        fail!(
            Settings,
            "with cp_size, the launcher's ranks are not the data-parallel ones: \
             give rank and world_size"
        );
    }
    settings.extend(NAMES.map(String::from).into_iter().zip(place.map(Into::into)));
    Ok(())
}

fn from_environment() -> Result<Option<Place>> {
    let is_set = |variable: &&str| std::env::var_os(variable).is_some_and(|text| !text.is_empty());
    let Some([rank, size]) = LAUNCHERS.into_iter().find(|pair| pair.iter().all(is_set)) else {
        return Ok(None);
    };
    let number = |variable: &str| {
        let text = std::env::var(variable).unwrap_or_default();
        text.trim().parse().map_err(|_| {
            error!(Settings, "{variable}={text:?} is not a number: give rank and world_size")
        })
    };
    Ok(Some([number(rank)?, number(size)?]))
}
