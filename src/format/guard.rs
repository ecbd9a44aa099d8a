//! Calls into the libraries of binary formats, which may panic on a damaged file.

use std::cell::Cell;
use std::io;
use std::iter::successors;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use nix::errno::Errno;

use crate::error::{Error, error};
use crate::storage::{Object, fatal};
use crate::text::printable;

/// Why something could not be decoded.
pub enum Fault {
    /// The file's content is at fault, so every machine finds the same.
    Damage(String),
    Machine(Error),
}

/// Runs a call into a library, and says whose fault it is if that fails. `work` must hold no code of
/// ours beside the call, or our own bug would pass for damage.
pub fn guarded<T, E: std::error::Error + 'static>(
    file: &Object,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, Fault> {
    // A library may turn a refused allocation into a panic or into mere text, but `errno` tells.
    Errno::clear();
    let cause = match without_panic(work) {
        Some(Ok(value)) => return Ok(value),
        _ if Errno::last() == Errno::ENOMEM => return Err(Fault::Machine(no_memory(file))),
        Some(Err(cause)) => cause,
        None => return Err(Fault::Damage("its structures are inconsistent".into())),
    };
    let mut causes = successors(Some(&cause as &dyn std::error::Error), |&it| it.source());
    let of_machine = causes.find_map(|cause| match cause.downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == io::ErrorKind::OutOfMemory => Some(no_memory(file)),
        Some(cause) => fatal(cause),
        None => cause.downcast_ref().cloned(),
    });
    Err(of_machine.map_or_else(|| Fault::Damage(cause.to_string()), Fault::Machine))
}

/// The error for a decoder whose allocation failed. The machine is at fault, and no record is bad.
pub fn no_memory(file: &Object) -> Error {
    let path = file.path.display();
    error!(System, "no memory to decompress {path}: raise the limit on memory, or lower workers")
}

/// Returns `None` if `work` panics, and leaves `errno` as it was at the panic.
fn without_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
    thread_local!(static ERRNO_AT_PANIC: Cell<i32> = const { Cell::new(0) });
    static QUIETEN: Once = Once::new();
    QUIETEN.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            ERRNO_AT_PANIC.set(Errno::last_raw());
            if !IS_INSIDE.get() {
                return report(info);
            }
            // Such a panic becomes an error, so its backtrace would only mislead.
            tracing::warn!("a format's library gave up: {}", printable(&info.to_string()));
        }));
    });
    IS_INSIDE.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_INSIDE.set(false);
    outcome.inspect_err(|_| Errno::set_raw(ERRNO_AT_PANIC.get())).ok()
}
