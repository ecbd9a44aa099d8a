//! Opening many files or sources side by side, because on a network the waiting is most of the cost.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::Semaphore;

use crate::error::Result;

const LOCAL_THREADS: usize = 8;
const LOCAL_FILES_A_THREAD: usize = 4;
/// A round trip to an object store takes a hundred times that to a file server.
const REMOTE_THREADS: usize = 128;

/// Each source opens its own files side by side, so all calls share one limit.
static SPARE_THREADS: Semaphore = Semaphore::const_new(2 * REMOTE_THREADS);

/// What `open` gives for each of `all`, in order, or the first error.
pub fn open_each<F: Sync, T: Send>(
    all: &[F],
    is_remote: bool,
    open: impl Fn(&F) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let threads = match is_remote {
        true => all.len().min(REMOTE_THREADS),
        false => all.len().div_ceil(LOCAL_FILES_A_THREAD).min(LOCAL_THREADS),
    };
    let next = AtomicUsize::new(0);
    let open_next = || {
        let at = next.fetch_add(1, Relaxed);
        // Each that comes before a failure has been begun, and the rest are not needed.
        Some((at, open(all.get(at)?).inspect_err(|_| next.store(all.len(), Relaxed))))
    };
    let work = || Vec::from_iter(std::iter::from_fn(open_next));
    let mut opened = std::thread::scope(|scope| {
        // Without a thread to spare, the caller's does more.
        let start = |_| {
            let permit = SPARE_THREADS.try_acquire().ok()?;
            std::thread::Builder::new().spawn_scoped(scope, move || (work(), drop(permit)).0).ok()
        };
        let others = Vec::from_iter((1..threads).map_while(start));
        let mut opened = work();
        for thread in others {
            opened.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        opened
    });
    opened.sort_unstable_by_key(|(at, _)| *at);
    opened.into_iter().map(|(_, outcome)| outcome).collect()
}
