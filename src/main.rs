//! The `batchring` executable.

fn main() -> std::process::ExitCode {
    // SAFETY: this is the first thing that the process does.
    unsafe { batchring::cli::run() }
}
