//! Requests that Python begins, polls and ends, so that an exception can cancel them.

use std::ffi::c_char;

use client_core::client::{Counting, Host, Opening, Place, WhenFull};

use super::{AGAIN, slice};
use crate::reader::{batchring_reader, begin, put, with_reader};
use crate::status::batchring_status::{self, *};
use crate::status::{guard, required, string};

/// A request that the daemon has yet to answer.
pub enum Task {
    Open(Box<Opening>),
    Count(Box<Counting>),
}

/// Begins to open a job, or to attach if `socket` is not NULL. A `world_size` of 0 means unknown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_open(
    socket: *const c_char,
    settings: *const c_char,
    rank: u64,
    world_size: u64,
    task: *mut *mut Task,
) -> batchring_status {
    let place = (world_size > 0).then_some(Place { rank, world_size });
    let host = Host { executable: None, place, when_full: WhenFull::Copy };
    // SAFETY: the package passes C strings and a writable pointer.
    guard(|| unsafe {
        let socket = (!socket.is_null()).then(|| string(socket, "socket")).transpose()?;
        let opening = begin(socket, string(settings, "settings")?, host)?;
        put(task, "task", Box::into_raw(Box::new(Task::Open(Box::new(opening)))))
    })
}

/// Begins to count the epoch's steps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_count(
    reader: *mut batchring_reader,
    task: *mut *mut Task,
) -> batchring_status {
    // SAFETY: the package passes an open reader and a writable pointer.
    unsafe {
        with_reader(reader, |inner| {
            let counting = Task::Count(Box::new(inner.reader.count_steps()?));
            put(task, "task", Box::into_raw(Box::new(counting)))
        })
    }
}

/// Waits one slice for a task's result: a reader's address, or the steps and the batches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_poll(
    task: *mut Task,
    result: *mut [u64; 2],
) -> batchring_status {
    guard(|| {
        // SAFETY: the package passes a task that only this thread has.
        let value = match required(unsafe { task.as_mut() }, "task")? {
            Task::Open(opening) => {
                opening.poll(slice())?.map(|it| [batchring_reader::boxed(it) as u64, 0])
            }
            Task::Count(counting) => counting.poll(slice())?.map(Into::into),
        };
        // SAFETY: the package passes a writable pointer.
        value.map_or(Ok(AGAIN), |value| unsafe { put(result, "result", value) })
    })
}

/// Frees a task, and cancels it if it is unanswered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_end(task: *mut Task) {
    guard(|| {
        // SAFETY: the package passes NULL or a task, once.
        drop((!task.is_null()).then(|| unsafe { Box::from_raw(task) }));
        Ok(BATCHRING_OK)
    });
}
