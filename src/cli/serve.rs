//! `batchring serve`

use super::job_arguments::JobArguments;
use crate::error::Result;
use crate::job::{self, Job};
use crate::protocol::{Access, Address};
use crate::text::printable;

/// Run a job's daemon in the foreground, until Ctrl-C or SIGTERM
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batchring serve 'data/*.jsonl' --tokenizer openai-community/gpt2 --seq-len 2048 --socket job.sock
  batchring serve job.toml --socket @my-job

Readers join with batchring.Loader.attach(SOCKET, ...) or batchring_attach().")]
pub struct ServeArguments {
    /// Where to listen: a path, or @NAME for a socket without a file
    /// (default: where a Loader with the same job looks)
    #[arg(long)]
    socket: Option<String>,
    #[command(flatten)]
    job: JobArguments,
}

pub fn run(arguments: ServeArguments) -> Result<()> {
    let job = Job::parse(&arguments.job.settings()?, &job::working_folder())?;
    let address = match &arguments.socket {
        Some(socket) => Address::parse(socket)?,
        None => Address::of_job(&job, &Access::of(&job), None, 0),
    };
    crate::daemon::serve(job, &address, |stream| {
        let files: usize = stream.corpus.sources.iter().map(|source| source.file_count()).sum();
        let (workers, address) = (stream.corpus.workers(), printable(&address.to_string()));
        // A daemon whose output has nowhere to go can still serve.
        let _ = super::output::print(&format!(
            "files: {files}, workers: {workers}, listening on {address}\n"
        ));
    })
}
