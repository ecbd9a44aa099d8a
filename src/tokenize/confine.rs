//! Tokenizing inside a process that is not ours, and that may fork at any time.
//!
//! A forked child has no thread but the one that forked. It would wait for ever on a pool that its
//! parent started, or on a lock that another thread held. So the engines get no pools, and a fork
//! waits until no thread is inside them.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Once, RwLock, RwLockWriteGuard};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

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

/// Makes this thread rayon's current pool during `work`, which must not call this again. It costs a
/// few microseconds, so it goes only around those calls of an engine that may use rayon.
///
/// rayon's own `use_current_thread` never frees its pool. So the thread runs as an ordinary worker,
/// of a pool that ends after one task.
pub fn as_rayon_pool<T>(work: impl FnOnce() -> T) -> T {
    let (mut worker, mut outcome) = (None, None);
    let builder = rayon_core::ThreadPoolBuilder::new().num_threads(1).spawn_handler(|unstarted| {
        worker = Some(unstarted);
        Ok(())
    });
    let pool = builder.build().expect("it starts no thread");
    let worker = worker.expect("the pool has one");
    // rayon aborts on a panic in a task.
    let task = Box::new(|| outcome = Some(catch_unwind(AssertUnwindSafe(work))));
    // SAFETY: this thread is the pool's only worker, so the task stays on it. `run` returns only when
    // the pool's tasks have ended, so the task outlives nothing that it borrows.
    pool.spawn(unsafe {
        std::mem::transmute::<Box<dyn FnOnce() + '_>, Box<dyn FnOnce() + Send>>(task)
    });
    drop(pool);
    worker.run();
    outcome.expect("the task has run").unwrap_or_else(|panic| resume_unwind(panic))
}

extern "C" fn close_gate() {
    let _ = HELD_FOR_FORK.try_with(|held| held.replace(Some(GATE.write().unpoisoned())));
}

extern "C" fn open_gate() {
    let _ = HELD_FOR_FORK.try_with(RefCell::take);
}

/// Keeps fastokens from starting its pool, which would also compete with our workers for the cores.
/// The pool gets its size once, from an environment variable that a library must not set, or else
/// from the cores of the first thread that asks. So a thread with one core asks first.
pub fn deny_fastokens_its_pool() {
    let ask_with_one_core = || {
        let this_thread = Pid::from_raw(0);
        let usable = sched_getaffinity(this_thread)?;
        let mut one = CpuSet::new();
        one.set((0..CpuSet::count()).find(|&core| usable.is_set(core) == Ok(true)).unwrap_or(0))?;
        sched_setaffinity(this_thread, &one).map(|()| fastokens::fanout::threads())
    };
    // If this fails, the pool starts. A forked child then does the pool's share of the work itself.
    if let Ok(thread) = std::thread::Builder::new().spawn(ask_with_one_core) {
        let _ = thread.join();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, Mutex};
    use std::time::Duration;

    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, fork};

    use super::*;

    #[test]
    fn a_thread_is_its_own_pool_only_during_the_work() {
        let here = || std::thread::current().id();
        assert_eq!(as_rayon_pool(|| rayon_core::join(here, here)), (here(), here()));
        assert_eq!(rayon_core::current_thread_index(), None);
        assert!(catch_unwind(|| as_rayon_pool(|| panic!("it reaches the caller"))).is_err());
        assert_eq!(rayon_core::current_thread_index(), None);
    }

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
