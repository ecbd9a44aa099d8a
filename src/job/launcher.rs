//! A process's place in a distributed run, as its launcher announced it.
//!
//! Launchers nest, and each leaves its variables to those inside it: torchrun or Lightning runs
//! under mpirun, and that under Slurm. The innermost one counts.

use serde::Deserialize;

use super::Settings;
use crate::error::{Error, Result, error, fail};

/// The names of the variables for a rank and a world size.
type RankVariables = [&'static str; 2];

const TORCH: RankVariables = ["RANK", "WORLD_SIZE"];
const OPEN_MPI: RankVariables = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
const MVAPICH: RankVariables = ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"];
/// Set by Hydra, which starts MPICH and Intel MPI, and by `srun --mpi=pmi2`.
const PMI: RankVariables = ["PMI_RANK", "PMI_SIZE"];
/// Not `SLURM_NTASKS`, because a batch script that runs one process has that too.
const SLURM: RankVariables = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"];
const PAIRS: [RankVariables; 5] = [TORCH, OPEN_MPI, MVAPICH, PMI, SLURM];

/// PMIx, and PMI over a port, tell the world size only to a process that connects.
const RANKS_WITHOUT_SIZE: [&str; 2] = ["PMIX_RANK", "PMI_ID"];
/// The processes on this machine, by torchrun and Ray, and by deepspeed.
const LOCAL_SIZES: [&str; 2] = ["LOCAL_WORLD_SIZE", "LOCAL_SIZE"];
/// Lightning takes the first that is set.
const MACHINE_RANKS: [&str; 2] = ["NODE_RANK", "GROUP_RANK"];
/// The `SLURM_STEP_ID` of the shell that salloc starts.
const INTERACTIVE_STEP: u64 = 0xffff_fffa;

/// Where a process stands among those of its run.
#[derive(Clone, Copy, PartialEq, Deserialize)]
pub struct Place {
    /// The process's number, from 0.
    pub rank: u64,
    /// The number of processes.
    pub world_size: u64,
}

/// What `/proc` says of a process's job control.
struct JobControl {
    group: i64,
    has_terminal: bool,
}

/// Completes `rank` and `world_size` from `known`, or else from the environment.
///
/// If one of them is given and differs from the launcher's, the launcher's ranks are not the
/// data-parallel ones, and nothing is filled in.
pub fn fill_in_place(settings: &mut Settings, known: Option<Place>) -> Result<()> {
    const NAMES: [&str; 2] = ["rank", "world_size"];
    let given = NAMES.map(|name| settings.get(name).filter(|value| !value.is_null()));
    if given.iter().all(Option::is_some) || given[1].is_some_and(|size| *size == 1) {
        return Ok(());
    }
    let Some(place) = known.map_or_else(from_environment, |place| Ok(Some(place)))? else {
        return Ok(());
    };
    let announced = [place.rank, place.world_size];
    if given.iter().zip(announced).any(|(given, number)| given.is_some_and(|it| *it != number)) {
        return Ok(());
    }
    if settings.get("cp_size").and_then(|size| size.as_u64()).is_some_and(|size| size > 1) {
        fail!(
            Settings,
            "with cp_size, the launcher's ranks are not the data-parallel ones: \
             give rank and world_size"
        );
    }
    settings.extend(NAMES.map(String::from).into_iter().zip(announced.map(Into::into)));
    Ok(())
}

fn from_environment() -> Result<Option<Place>> {
    if let Some(place) = read_pair(TORCH)? {
        return check_torch(place).map(|()| Some(place));
    }
    let outer = from_mpi_or_slurm()?;
    let outer_size = outer.map_or(1, |outer| outer.world_size);
    match (number("WORLD_SIZE"), number("LOCAL_RANK")) {
        (Some(size), Some(local_rank)) if size > outer_size => {
            from_lightning(size, local_rank).map(Some)
        }
        (Some(size), None) if size > outer_size => Err(too_few()),
        (None, local_rank) if outer.is_none() && local_rank.max(number("RANK")) > Some(0) => {
            Err(too_few())
        }
        _ => Ok(outer),
    }
}

/// Refuses a `RANK` that was set once for several processes: by a batch script, or for a pod.
fn check_torch(place @ Place { rank, world_size: size }: Place) -> Result<()> {
    // Lightning sets these two for its processes, and leaves their `RANK` as it was.
    if size > 1 && is_set("NODE_RANK") && number("LOCAL_RANK") > Some(rank) {
        return Err(contradiction());
    }
    // A launcher that starts the processes itself may number them as it likes.
    if is_set("TORCHELASTIC_RUN_ID") || LOCAL_SIZES.into_iter().any(is_set) {
        return Ok(());
    }
    let Ok(Some(outer)) = from_mpi_or_slurm() else { return Ok(()) };
    // srun also starts tasks that have nothing to do with each other.
    let is_lone_task = size == 1 && matches!(from_mpi(), Ok(None));
    if size > outer.world_size || place == outer || is_lone_task {
        Ok(())
    } else {
        Err(contradiction())
    }
}

/// Lightning does not say how many processes a machine has, only that all have equally many.
fn from_lightning(size: u64, local_rank: u64) -> Result<Place> {
    let machine = MACHINE_RANKS.into_iter().find_map(number).unwrap_or(0);
    let local_sizes = match LOCAL_SIZES.into_iter().find_map(number) {
        Some(known) => known..=known,
        None => 1..=size.min(u16::MAX.into()),
    };
    let mut ranks = local_sizes
        .filter(|&each| local_rank < each && size.is_multiple_of(each) && machine < size / each)
        .map(|each| machine * each + local_rank);
    let rank = ranks.next().ok_or_else(contradiction)?;
    if ranks.all(|other| other == rank) {
        Ok(Place { rank, world_size: size })
    } else {
        Err(too_few())
    }
}

fn from_mpi_or_slurm() -> Result<Option<Place>> {
    if let Some(place) = from_mpi()? {
        return Ok(Some(place));
    }
    let step = read_pair(SLURM)?;
    // Half a pair that says more than Slurm's step does comes from a launcher that is unknown here.
    let (rank, size) = step.map_or((0, 1), |step| (step.rank, step.world_size));
    let pairs = [OPEN_MPI, MVAPICH, PMI, SLURM];
    let ranks = pairs.iter().map(|pair| pair[0]).chain(RANKS_WITHOUT_SIZE);
    if ranks.filter_map(number).any(|other| other != rank)
        || pairs.iter().filter_map(|pair| number(pair[1])).any(|other| other > size)
    {
        return Err(too_few());
    }
    Ok(step.filter(|_| rank > 0 || !is_in_slurm_shell()))
}

fn from_mpi() -> Result<Option<Place>> {
    // Only Hydra sets `MPI_LOCALRANKID`. What srun has set may be meant for mpirun's own daemons.
    let is_sruns = !is_set("MPI_LOCALRANKID") && PMI.map(number) == SLURM.map(number);
    let pmi = if is_sruns { None } else { read_pair(PMI)? };
    let mut places = [read_pair(OPEN_MPI)?, read_pair(MVAPICH)?, pmi].into_iter().flatten();
    let place = places.next();
    if places.all(|other| Some(other) == place) { Ok(place) } else { Err(contradiction()) }
}

/// Whether a user started this process from the shell of `srun --pty` or salloc. That shell is its
/// step's task 0, and the other tasks have ended.
///
/// `SLURM_PTY_PORT` is not enough. A step that is started from such a shell inherits it, though its
/// task 0 has no terminal. And `srun --pty python train.py` has it, though no shell has put the
/// trainer in a process group of its own.
fn is_in_slurm_shell() -> bool {
    let is_shell = |task: u64| {
        let (task, own) = (job_control(&task.to_string())?, job_control("self")?);
        Some(task.has_terminal && own.group != task.group)
    };
    number("SLURM_STEP_ID") == Some(INTERACTIVE_STEP)
        || is_set("SLURM_PTY_PORT") && number("SLURM_TASK_PID").and_then(is_shell).unwrap_or(true)
}

fn job_control(process: &str) -> Option<JobControl> {
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    Some(JobControl { group: fields.get(2)?.parse().ok()?, has_terminal: *fields.get(4)? != "0" })
}

/// The place in a pair of variables, if both are set.
fn read_pair(pair: RankVariables) -> Result<Option<Place>> {
    if !pair.into_iter().all(is_set) {
        return Ok(None);
    }
    let [rank, size] = pair.map(|name| {
        number(name).ok_or_else(|| {
            error!(Settings, "{name}={:?} is not a number: give rank and world_size", text(name))
        })
    });
    let (rank, size) = (rank?, size?);
    if rank < size { Ok(Some(Place { rank, world_size: size })) } else { Err(contradiction()) }
}

fn contradiction() -> Error {
    refusal("contradict each other")
}

fn too_few() -> Error {
    refusal("do not suffice to tell this process's rank and the world size")
}

fn refusal(cause: &str) -> Error {
    let names = PAIRS.into_iter().flatten().chain(RANKS_WITHOUT_SIZE).chain(["LOCAL_RANK"]);
    let names = names.chain(LOCAL_SIZES).chain(MACHINE_RANKS).filter(|name| is_set(name));
    let found: Vec<_> = names.map(|name| format!("{name}={}", text(name))).collect();
    error!(
        Settings,
        "the launcher's variables {cause} ({}): give rank and world_size, or in Python make the \
         loader after init_process_group",
        found.join(", ")
    )
}

fn text(variable: &str) -> String {
    std::env::var_os(variable).unwrap_or_default().to_string_lossy().into_owned()
}

fn is_set(variable: &str) -> bool {
    !text(variable).is_empty()
}

/// `None` also for -1, which some trainers write for "not distributed".
fn number(variable: &str) -> Option<u64> {
    text(variable).trim().parse().ok()
}
