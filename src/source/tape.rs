//! Blocks of runs, which can only be decoded in order, for workers that come in any order.
//!
//! A tape is a decoder somewhere in a run, with the blocks that have been asked of it. Whichever
//! worker holds it decodes forward and hands each of those over, so none is passed and lost. Readers
//! at different positions get different tapes. Tapes only save time: any block can be had from a new one.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::error::{Result, contain_panic};
use crate::format::{Chunk, Decoder};
use crate::sync::Unpoisoned;

/// The readers at different positions that a source keeps tapes for.
const KEPT_POSITIONS: usize = 8;

/// A resume deep in an archive gives up its worker this often, so that other readers are served.
const BLOCKS_A_TURN: usize = 4;

type Slot = OnceLock<Result<Chunk>>;

/// A file or a row group that must be read from its start.
pub struct Run {
    pub file: u32,
    pub row_group: u32,
    /// The blocks that can be read alone, in the files before it.
    pub blocks_before: u64,
    /// A guess from its size, which sets its pace among other runs. It is part of the stream.
    pub estimated_blocks: u64,
    /// Its number of blocks, from when someone has read the last; until then, more than any.
    pub blocks: AtomicU64,
}

impl Run {
    /// Blocks past the end are empty, so it is only the work that depends on who knows the end.
    pub fn known_end(&self) -> u64 {
        self.blocks.load(Ordering::Relaxed)
    }
}

/// A source's tapes, the last used at the back.
pub struct Tapes {
    tapes: Mutex<VecDeque<Arc<Tape>>>,
    limit: usize,
}

struct Tape {
    run: u32,
    /// The first block that can still be asked for. It changes under the lock of `Tapes`.
    free_from: AtomicU64,
    requests: Mutex<VecDeque<(u64, Weak<Slot>)>>,
    head: Mutex<Head>,
    is_spent: AtomicBool,
}

enum Head {
    Unopened,
    At(u64, Box<dyn Decoder>),
    /// What every further block gives.
    Spent(Result<()>),
}

/// A claim on one block of a run.
pub struct Ticket {
    tape: Arc<Tape>,
    block: u64,
    slot: Arc<Slot>,
}

impl Tapes {
    /// For a source that is read `width` runs at a time.
    pub fn new(width: usize) -> Self {
        Self { tapes: Mutex::default(), limit: KEPT_POSITIONS * width }
    }

    /// Never waits for a decoder.
    pub fn request(&self, run: u32, block: u64) -> Ticket {
        let mut tapes = self.tapes.lock().unpoisoned();
        tapes.retain(|tape| !tape.is_spent.load(Ordering::Relaxed));
        let free_from = |index: &usize| tapes[*index].free_from.load(Ordering::Relaxed);
        let behind = (0..tapes.len()).filter(|at| tapes[*at].run == run && free_from(at) <= block);
        let nearest = behind.max_by_key(free_from);
        let tape = nearest.and_then(|index| tapes.remove(index)).unwrap_or_else(|| {
            let (requests, head) = (Mutex::default(), Mutex::new(Head::Unopened));
            Arc::new(Tape { run, free_from: 0.into(), requests, head, is_spent: false.into() })
        });
        let slot = Arc::default();
        tape.free_from.store(block + 1, Ordering::Relaxed);
        tape.requests.lock().unpoisoned().push_back((block, Arc::downgrade(&slot)));
        if tapes.len() == self.limit {
            tapes.pop_front();
        }
        tapes.push_back(tape.clone());
        Ticket { tape, block, slot }
    }
}

impl Ticket {
    /// Decodes a few blocks towards its own, and says whether that has come.
    pub fn wind(&self, run: &Run, open: impl Fn() -> Result<Box<dyn Decoder>>) -> bool {
        for _ in 0..BLOCKS_A_TURN {
            if self.block >= run.known_end() {
                let _ = self.slot.set(Ok(Chunk::default()));
            }
            // The lock is let go between blocks, so that a worker whose block has come can leave.
            let head = self.slot.get().is_none().then(|| self.tape.head.lock().unpoisoned());
            let Some(mut head) = head.filter(|_| self.slot.get().is_none()) else { break };
            let state = std::mem::replace(&mut *head, Head::Unopened);
            *head = contain_panic(|| match state {
                Head::Unopened => self.tape.advance(run, 0, open()?),
                Head::At(block, decoder) => self.tape.advance(run, block, decoder),
                Head::Spent(outcome) => {
                    let _ = self.slot.set(outcome.clone().map(|()| Chunk::default()));
                    Ok(Head::Spent(outcome))
                }
            })
            .unwrap_or_else(|failure| Head::Spent(Err(failure)));
            self.tape.is_spent.store(matches!(*head, Head::Spent(_)), Ordering::Relaxed);
        }
        self.slot.get().is_some()
    }

    /// The block, once `wind` has said that it has come.
    pub fn chunk(&self) -> Result<&Chunk> {
        self.slot.get().expect("the tape was wound to it").as_ref().map_err(Clone::clone)
    }
}

impl Tape {
    fn advance(&self, run: &Run, block: u64, mut decoder: Box<dyn Decoder>) -> Result<Head> {
        let chunk = decoder.next_chunk()?;
        let is_last = chunk.is_last;
        if is_last {
            run.blocks.store(block + 1, Ordering::Relaxed);
        }
        let request = self.requests.lock().unpoisoned().pop_front_if(|request| request.0 == block);
        if let Some(slot) = request.and_then(|request| request.1.upgrade()) {
            let _ = slot.set(Ok(chunk));
        }
        Ok(if is_last { Head::Spent(Ok(())) } else { Head::At(block + 1, decoder) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten chunks, each of which holds its own number.
    struct Counter(u8);

    impl Decoder for Counter {
        fn next_chunk(&mut self) -> Result<Chunk> {
            self.0 += 1;
            Ok(Chunk { bytes: vec![self.0 - 1], is_last: self.0 == 10, ..Chunk::default() })
        }
    }

    #[test]
    fn workers_in_any_order_and_readers_at_two_places_need_one_decoder_a_place() {
        let blocks = u64::MAX.into();
        let run = Run { file: 0, row_group: 0, blocks_before: 0, estimated_blocks: 1, blocks };
        let (tapes, opened) = (Tapes::new(1), AtomicU64::new(0));
        let open = || {
            opened.fetch_add(1, Ordering::Relaxed);
            Ok(Box::new(Counter(0)) as Box<dyn Decoder>)
        };
        let asked = [5, 0, 6, 1, 7, 2, 9, 10, 11];
        let tickets = asked.map(|block| tapes.request(0, block));
        for (ticket, block) in tickets.iter().zip(asked).rev() {
            let expected = Vec::from_iter((block < 10).then_some(block as u8));
            let turns = 1 + std::iter::repeat_with(|| ticket.wind(&run, open))
                .take_while(|done| !done)
                .count();
            assert_eq!(ticket.chunk().unwrap().bytes, expected);
            assert_eq!(turns > 1, block == 11, "only the first to come has far to go");
        }
        assert_eq!((opened.into_inner(), run.known_end()), (2, 10));
    }
}
