//! Standard output.

use std::io::{self, Write};

use crate::error::{Result, fail};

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
