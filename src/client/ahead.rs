//! The batches that Python has made into CUDA tensors before the trainer asks for them.
//!
//! Between two takes the trainer's step drives torch's and the driver's code out of the processor's
//! caches, so the first batch after it costs several times as much as each further one. Hence one take
//! makes many. The reader's position moves only when a batch is handed out.

use std::collections::VecDeque;

use super::next::SlotNews;
use super::releases::GROUPS_A_RING;
use crate::batch::MOST_BATCHES_AHEAD;
use crate::gpu::StreamId;

/// The batches that are ahead have at most this many bytes, unless one alone has more.
const MOST_BYTES: usize = 8 << 20;

pub struct Ahead {
    made: VecDeque<Made>,
    most: usize,
    /// The stream that the last batch was handed out on, and how many in a row were.
    last_stream: StreamId,
    run: usize,
}

pub struct Made {
    pub progress: SlotNews,
    /// The slot whose device slot the tensors view, if they do.
    pub slot: Option<usize>,
}

impl Ahead {
    pub fn new(ring_slots: usize, batch_bytes: usize) -> Self {
        let most = (ring_slots / GROUPS_A_RING)
            .min(MOST_BYTES / batch_bytes.max(1))
            .min(MOST_BATCHES_AHEAD);
        Self { made: VecDeque::new(), most, last_stream: StreamId::DEFAULT, run: 0 }
    }

    pub fn count(&self) -> usize {
        self.made.len()
    }

    /// A batch that is taken on another stream than it was made on must wait for that one. So the
    /// reader goes only as far ahead as the caller has kept to `stream`.
    pub fn has_room(&self, stream: StreamId) -> bool {
        self.made.is_empty()
            || (stream == self.last_stream && self.count() < self.most.min(self.run))
    }

    pub fn push(&mut self, made: Made) {
        self.made.push_back(made);
    }

    pub fn hand_out(&mut self, stream: StreamId) -> Option<Made> {
        let made = self.made.pop_front()?;
        self.run = if stream == self.last_stream { self.run + 1 } else { 1 };
        self.last_stream = stream;
        Some(made)
    }
}
