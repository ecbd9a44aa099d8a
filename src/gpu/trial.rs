//! What `python -m batchring --check-gpu` needs to time kernels: repeated launches, and those of
//! kernels/variants.cu. No setting leads here.

use std::cell::Cell;

use super::driver::StreamId;
use super::kernel::{BatchArgument, Output};
use super::kernels::Kernels;
use crate::batch::Field;
use crate::error::Result;

/// How a thread launches the kernels of a batch.
#[derive(Clone, Copy)]
pub struct Trial {
    /// Whether the variants take the place of the kernels that have one.
    pub runs_variants: bool,
    /// How often the kernels run after the one upload.
    pub repeats: u32,
}

thread_local!(static TRIAL: Cell<Option<Trial>> = const { Cell::new(None) });

impl Trial {
    /// Begins a trial on this thread, or with `None` ends it.
    pub fn set(trial: Option<Self>) {
        TRIAL.set(trial);
    }

    pub(super) fn current() -> Option<Self> {
        TRIAL.get()
    }

    /// # Safety
    /// As for [`Kernels::expand`].
    pub(super) unsafe fn expand(
        self,
        kernels: &Kernels,
        batch: &BatchArgument,
        outputs: Vec<Output>,
        stream: StreamId,
    ) -> Result<()> {
        let has_variant =
            |it: &Output| matches!(it.array.field, Field::DenseMask | Field::BlockMask);
        let (tried, usual): (Vec<_>, Vec<_>) =
            outputs.into_iter().partition(|it| self.runs_variants && has_variant(it));
        // SAFETY: passed on from the caller.
        (0..self.repeats).try_for_each(|_| unsafe {
            kernels.expand(batch, usual.iter().cloned(), stream)?;
            kernels.variants.expand(batch, &tried, stream)
        })
    }
}
