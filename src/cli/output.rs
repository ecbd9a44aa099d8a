//! Standard output.

use std::io::{self, Write};

use crate::error::{Result, fail};

/// Whether standard output is a terminal that takes colour, and `NO_COLOR` is not set.
pub fn has_colour() -> bool {
    anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never
}

/// Writes to standard output. A closed pipe, as under `head`, is not a failure.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            fail!(System, "cannot write the output: {cause}")
        }
        _ => Ok(()),
    }
}
