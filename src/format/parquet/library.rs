//! The border to the Parquet library: its access to a file, and the meaning of its failures.

use std::cell::Cell;
use std::panic;
use std::sync::{Arc, Once};

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::error::{Error, Result, contain_panic};
use crate::storage::{Object, Sequential, fatal};

/// Runs the library. The inner error is damage to the file, on which it may also panic.
pub fn guarded<T>(work: impl FnOnce() -> Result<T, ParquetError>) -> Result<Result<T, String>> {
    // Such a panic becomes a bad record, so its message and backtrace would only mislead.
    thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
    static QUIETEN: Once = Once::new();
    QUIETEN.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_INSIDE.get() {
                report(info)
            }
        }));
    });
    IS_INSIDE.set(true);
    let outcome = contain_panic(|| Ok(work()));
    IS_INSIDE.set(false);
    let Ok(outcome) = outcome else {
        return Ok(Err("its Parquet structures are inconsistent".to_owned()));
    };
    if let Err(ParquetError::External(cause)) = &outcome {
        let failure = cause.downcast_ref::<Error>().cloned();
        if let Some(failure) = failure.or_else(|| fatal(cause.downcast_ref()?)) {
            return Err(failure);
        }
    }
    Ok(outcome.map_err(|cause| cause.to_string()))
}

/// The library's access to a file, with our checks and without a descriptor held open.
pub struct Pages(pub Arc<Object>);

impl Length for Pages {
    fn len(&self) -> u64 {
        self.0.size()
    }
}

impl ChunkReader for Pages {
    type T = Sequential;

    fn get_read(&self, start: u64) -> Result<Sequential, ParquetError> {
        Ok(Sequential::new(self.0.clone(), start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if start.saturating_add(length as u64) > self.0.size() {
            return Err(ParquetError::EOF("a page ends outside the file".into()));
        }
        let mut bytes = vec![0; length];
        let read = self.0.read_at(&mut bytes, start);
        read.map_err(|failure| ParquetError::External(Box::new(failure)))?;
        Ok(bytes.into())
    }
}
