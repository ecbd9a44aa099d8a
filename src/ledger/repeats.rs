//! What a resume gives a second time, because its window has to start again.

use std::fmt;
use std::ops::Add;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Repeats {
    /// The rows that had been delivered of the window.
    pub rows: u64,
    /// The most documents that may come again besides, from before the window or before a replan.
    pub documents: u64,
}

impl Add for Repeats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { rows: self.rows + other.rows, documents: self.documents + other.documents }
    }
}

impl fmt::Display for Repeats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "some records at this state's position were read or cut otherwise when it was \
             saved, so its window starts again. No document is lost, and those of {} rows come a \
             second time",
            self.rows
        )?;
        match self.documents {
            0 => Ok(()),
            documents => write!(f, ", as may up to {documents} earlier ones"),
        }
    }
}
