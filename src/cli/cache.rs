//! `batchring cache`

use std::path::PathBuf;

use indicatif::{DecimalBytes, HumanDuration};
use serde_json::json;

use super::figures::count;
use super::output::print;
use crate::error::{Result, error, fail};
use crate::storage::{CACHE_FOLDER, CacheFolder};

/// Show what a job's cache holds, or clear it
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batchring cache /shared/cache
  batchring cache /shared/cache --clear")]
pub struct CacheArguments {
    /// The folder that the job gives as cache
    folder: PathBuf,
    /// Remove all its entries; jobs that are running only lose time
    #[arg(long)]
    clear: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(CacheArguments { folder, clear, json }: CacheArguments) -> Result<()> {
    let is_subfolder = folder.ends_with(CACHE_FOLDER) && !folder.join(CACHE_FOLDER).exists();
    let given = folder.parent().filter(|_| is_subfolder).unwrap_or(&folder);
    let (cache, shown) = (CacheFolder::new(given, None), folder.display());
    if !folder.is_dir() {
        fail!(Settings, "{shown} is not a folder: give the one that the job has as cache");
    }
    let files = cache.files().map_err(|cause| error!(System, "cannot list {shown}: {cause}"))?;
    if clear {
        cache.clear().map_err(|cause| error!(System, "cannot clear {shown}: {cause}"))?;
    }
    let bytes: u64 = files.iter().map(|file| file.bytes).sum();
    let ages = Vec::from_iter(files.iter().filter(|it| !it.is_claim).map(|it| it.age));
    let (entries, unfinished) = (ages.len() as u64, files.len() - ages.len());
    if json {
        let report =
            json!({"version": 1, "entries": entries, "unfinished": unfinished, "bytes": bytes});
        return print(&format!("{report}\n"));
    }
    let held = format!("{} entries, {}", count(entries), DecimalBytes(bytes));
    print(&match (clear, ages.first()) {
        (true, _) => format!("removed {held}\n"),
        (false, None) => format!("{held}\n"),
        (false, Some(&oldest)) => {
            format!("{held}; the oldest was last used {} ago\n", HumanDuration(oldest))
        }
    })
}
