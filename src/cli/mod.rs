//! The command line: one file for each command.

mod cache;
mod columns;
mod decoding;
mod demo;
mod doctor;
mod figures;
mod inspect;
mod job_arguments;
mod origins;
mod output;
mod page;
mod prepare;
mod preview;
mod progress;
mod rows;
mod run_arguments;
mod serve;
mod status;
mod trace;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::error::ErrorKind;
use crate::protocol::Address;
use output::print;

/// A loader daemon for language-model training: raw text in, packed batches out.
#[derive(Parser)]
#[command(
    name = "batchring",
    version,
    max_term_width = 100,
    after_help = "\
Examples:
  batchring demo
  batchring preview 'data/*.jsonl' --tokenizer openai-community/gpt2
  batchring status --watch

Training needs none of these: batchring.Loader starts its daemon itself.
The exit status is 0 for success, 2 for wrong usage or settings, and 1 for other failures."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a daemon and a reader on a built-in corpus; needs no network, GPU or Python
    Demo,
    Inspect(inspect::InspectArguments),
    Prepare(prepare::Arguments),
    /// Say what this machine offers: shared memory, the CUDA driver, and each GPU
    Doctor,
    Preview(preview::PreviewArguments),
    Serve(serve::ServeArguments),
    Status(status::StatusArguments),
    Cache(cache::CacheArguments),
    Trace(trace::TraceArguments),
    /// Print a shell's completions
    #[command(after_help = "Example:\n  source <(batchring completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
    /// What a client runs when its job has no daemon
    #[command(hide = true)]
    OnDemand {
        address: String,
    },
    /// What a client runs when its daemon is in another container
    #[command(hide = true)]
    ListInputs,
    /// What a client runs to read a job file
    #[command(hide = true)]
    JobFile {
        path: PathBuf,
    },
}

/// Runs the command line. Exits with 2 for wrong usage or settings, and 1 for other failures.
///
/// # Safety
/// Call it first in `main`: it may set environment variables, close descriptors and fork.
pub unsafe fn run() -> ExitCode {
    // Printing a backtrace allocates under a lock, so without memory it would hang and not abort.
    if std::env::var_os("BATCHRING_LOG").is_none_or(|level| level != "debug") {
        // SAFETY: the caller promises that no other thread has started.
        unsafe { std::env::remove_var("RUST_BACKTRACE") };
    }
    let outcome = match Cli::parse().command {
        Command::Demo => demo::run(),
        Command::Inspect(arguments) => inspect::run(arguments),
        Command::Prepare(arguments) => prepare::run(arguments),
        Command::JobFile { path } => {
            print(&serde_json::json!(job_arguments::read_job_file(&path)).to_string())
        }
        Command::Doctor => doctor::run(),
        Command::Preview(arguments) => preview::run(arguments),
        Command::Serve(arguments) => serve::run(arguments),
        Command::Status(arguments) => status::run(arguments),
        Command::Trace(arguments) => trace::run(arguments),
        Command::Cache(arguments) => cache::run(arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "batchring", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::OnDemand { address } => Address::parse(&address)
            // SAFETY: nothing so far has started a thread or kept a file open.
            .and_then(|address| unsafe { crate::daemon::start_on_demand(&address) }),
        // SAFETY: as above.
        Command::ListInputs => unsafe { crate::daemon::list_inputs() },
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "error: {error}");
    ExitCode::from(if error.kind() == ErrorKind::Settings { 2 } else { 1 })
}
