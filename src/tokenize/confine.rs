//! Tokenizing inside a process that is not ours, and that may fork at any time.
//!
//! A forked child has no thread but the one that forked, so it would wait for ever on a lock that
//! another thread held. A fork therefore waits until no thread is inside an engine.

use std::cell::RefCell;
use std::sync::{Once, RwLock, RwLockWriteGuard};

use crate::sync::Unpoisoned;

/// The lock that keeps a fork out of the engines. Threads inside an engine share it, and a fork
/// holds it alone.
static GATE: RwLock<()> = RwLock::new(());

thread_local! {
    static HELD_FOR_FORK: RefCell<Option<RwLockWriteGuard<'static, ()>>> = const { RefCell::new(None) };
}

/// Runs `work`, which may build and use tokenizers, while no fork can happen.
///
/// `work` must not fork, call this again, or wait for a thread that does.
pub fn confined<T>(work: impl FnOnce() -> T) -> T {
    static SET_UP: Once = Once::new();
    let _inside = GATE.read().unpoisoned();
    SET_UP.call_once(|| {
        // SAFETY: the handlers touch only the gate, and this library is never unloaded.
        unsafe { nix::libc::pthread_atfork(Some(close_gate), Some(open_gate), Some(open_gate)) };
    });
    work()
}

extern "C" fn close_gate() {
    let _ = HELD_FOR_FORK.try_with(|held| held.replace(Some(GATE.write().unpoisoned())));
}

extern "C" fn open_gate() {
    let _ = HELD_FOR_FORK.try_with(RefCell::take);
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, Mutex};
    use std::time::Duration;

    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, fork};

    use super::*;

    #[test]
    fn a_child_inherits_no_lock_that_confined_work_holds() {
        let (lock, is_held) = (Mutex::new(()), Barrier::new(2));
        let hold_for_a_while = || {
            let _held = lock.lock();
            is_held.wait();
            std::thread::sleep(Duration::from_millis(100));
        };
        std::thread::scope(|scope| {
            scope.spawn(|| confined(hold_for_a_while));
            is_held.wait();
            // SAFETY: the child only tries a lock, and ends without running anything else.
            match unsafe { fork() }.unwrap() {
                // SAFETY: it ends the process.
                ForkResult::Child => unsafe { nix::libc::_exit(lock.try_lock().is_err().into()) },
                ForkResult::Parent { child } => {
                    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
                }
            }
        });
    }
}
