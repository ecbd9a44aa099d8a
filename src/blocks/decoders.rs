//! Chunks that can only be decoded in order, for workers that come in any order.
//!
//! Workers share a decoder, and the chunks that they ask of it wait in a queue. Whichever worker
//! holds it decodes forward and hands each of those over, so none is passed and lost. Readers at
//! different positions get different decoders, and one lives only as long as a reader holds one of
//! its blocks. Sharing only saves time: any chunk can be had from a new decoder.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::budget::Budget;
use crate::error::{Result, contain_panic};
use crate::format::{Chunk, Decoder};
use crate::order::Strand;
use crate::sync::Unpoisoned;

/// A resume deep in an archive gives up its worker this often, so that other readers are served.
const CHUNKS_A_TURN: usize = 4;

/// Decoding this many slices takes longer than opening a file.
const FAR_SLICES: u64 = 16;

type ChunkCell = OnceLock<Result<Chunk>>;

/// The strand that a decoder reads, with the seed of its row groups' order; or a run of version 1.
#[derive(PartialEq, Eq, Hash)]
pub enum DecoderKey {
    Run(u32),
    Strand(Strand, Option<u64>),
}

/// A chunk's position in its strand. A run's chunks count as slices of one part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ChunkId {
    pub slice: u64,
    pub part: u64,
}

/// A source's decoders, by what they decode.
pub struct Decoders<K> {
    decoders: Mutex<HashMap<K, Vec<Weak<SharedDecoder>>>>,
    budget: Arc<Budget>,
}

pub struct SharedDecoder {
    requests: Mutex<ChunkQueue>,
    head: Mutex<Reached>,
    has_failed: AtomicBool,
    budget: Arc<Budget>,
}

#[derive(Default)]
struct ChunkQueue {
    waiting: VecDeque<(ChunkId, Weak<ChunkCell>)>,
    /// The first chunk that can still be asked for.
    free_from: ChunkId,
}

#[derive(Default)]
struct Reached {
    state: Decoding,
    /// The slice that the decoder was last asked to reach.
    aim: u64,
    /// The memory that the budget has granted to the decoder.
    held_bytes: u64,
}

#[derive(Default)]
enum Decoding {
    #[default]
    Unopened,
    At(ChunkId, Box<dyn Decoder>),
    /// The decoder has ended or failed. Every further chunk is empty, or is this error.
    Spent(Result<()>),
}

/// A claim on one chunk.
pub struct ChunkRequest {
    pub shared: Arc<SharedDecoder>,
    cell: Arc<ChunkCell>,
}

impl<K: Hash + Eq> Decoders<K> {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { decoders: Mutex::default(), budget }
    }

    /// Claims a chunk on the nearest decoder that has not passed it, or on a new one. It never
    /// waits.
    pub fn request(&self, key: K, chunk: ChunkId) -> ChunkRequest {
        let mut all = self.decoders.lock().unpoisoned();
        // Sweeping only when full, and leaving as much room as was kept, costs O(1) an entry.
        if all.len() == all.capacity() {
            all.retain(|_, decoders| decoders.iter().any(|shared| shared.strong_count() > 0));
            let live = all.len();
            all.reserve(live);
        }
        let decoders = all.entry(key).or_default();
        decoders.retain(|shared| shared.strong_count() > 0);
        let sound = decoders
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|it| !it.has_failed.load(Ordering::Relaxed));
        let free_from = |shared: &Arc<SharedDecoder>| shared.requests.lock().unpoisoned().free_from;
        let nearest = sound.filter(|shared| free_from(shared) <= chunk).max_by_key(free_from);
        let shared = nearest.unwrap_or_else(|| {
            let (requests, head, budget) =
                (Mutex::default(), Mutex::default(), self.budget.clone());
            let shared =
                Arc::new(SharedDecoder { requests, head, has_failed: false.into(), budget });
            decoders.push(Arc::downgrade(&shared));
            shared
        });
        let (cell, mut requests) = (Arc::default(), shared.requests.lock().unpoisoned());
        requests.free_from = ChunkId { part: chunk.part + 1, ..chunk };
        requests.waiting.push_back((chunk, Arc::downgrade(&cell)));
        drop(requests);
        ChunkRequest { shared, cell }
    }
}

impl ChunkRequest {
    /// Decodes a few chunks towards this request's, and returns whether that has come. `open` gives
    /// a decoder at or before a slice, with the slice that it is at. `on_end` is told the last
    /// chunk's id.
    pub fn decode_towards(
        &self,
        open: impl Fn(u64) -> Result<(u64, Box<dyn Decoder>)>,
        on_end: impl Fn(ChunkId),
    ) -> bool {
        for _ in 0..CHUNKS_A_TURN {
            // The lock is let go between chunks, so that a worker whose chunk has come can leave.
            let head = self.cell.get().is_none().then(|| self.shared.head.lock().unpoisoned());
            let Some(mut head) = head.filter(|_| self.cell.get().is_none()) else { break };
            let state = std::mem::take(&mut head.state);
            let first = self.shared.first_wanted().expect("this request is waiting").slice;
            let is_new_aim = std::mem::replace(&mut head.aim, first) != first;
            let opened = || open(first).map(|(slice, it)| (ChunkId { slice, part: 0 }, it));
            head.state = contain_panic(|| match state {
                Decoding::Unopened => opened().map(|(next, decoder)| Decoding::At(next, decoder)),
                // A new decoder may start nearer, at a frame or a row group.
                Decoding::At(next, decoder) if is_new_aim && first > next.slice + FAR_SLICES => {
                    let (next, decoder) =
                        std::cmp::max_by_key(opened()?, (next, decoder), |it| it.0);
                    Ok(Decoding::At(next, decoder))
                }
                Decoding::At(next, decoder) => self.advance(next, decoder, &on_end),
                Decoding::Spent(outcome) => {
                    let _ = self.cell.set(outcome.clone().map(|()| Chunk::default()));
                    Ok(Decoding::Spent(outcome))
                }
            })
            .unwrap_or_else(|failure| Decoding::Spent(Err(failure)));
            self.shared
                .has_failed
                .store(matches!(head.state, Decoding::Spent(Err(_))), Ordering::Relaxed);
            self.shared.keep_within_budget(&mut head);
        }
        self.cell.get().is_some()
    }

    /// Answers the request with an empty chunk, when that is known to lie past the end.
    pub fn leave_empty(&self) {
        let _ = self.cell.set(Ok(Chunk::default()));
    }

    /// The chunk, once `decode_towards` has said that it has come.
    pub fn chunk(&self) -> Result<&Chunk> {
        self.cell.get().expect("it has been decoded").as_ref().map_err(Clone::clone)
    }

    fn advance(
        &self,
        id: ChunkId,
        mut decoder: Box<dyn Decoder>,
        on_end: impl Fn(ChunkId),
    ) -> Result<Decoding> {
        // Parts are asked for before it is known how many a slice has. Those that the slice lacks
        // are answered first: decoding on for them would pass a chunk that is yet to be asked for.
        self.shared.hand_over(id, None);
        if self.cell.get().is_some() {
            return Ok(Decoding::At(id, decoder));
        }
        let chunk = decoder.next_chunk()?;
        let next = match chunk.continues {
            true => ChunkId { part: id.part + 1, ..id },
            false => ChunkId { slice: id.slice + 1, part: 0 },
        };
        let is_last = chunk.is_last;
        if is_last {
            on_end(id);
        }
        self.shared.hand_over(next, Some((id, chunk)));
        Ok(if is_last { Decoding::Spent(Ok(())) } else { Decoding::At(next, decoder) })
    }
}

impl SharedDecoder {
    fn first_wanted(&self) -> Option<ChunkId> {
        let waiting = &mut self.requests.lock().unpoisoned().waiting;
        let is_done =
            |cell: &Weak<ChunkCell>| cell.upgrade().is_none_or(|cell| cell.get().is_some());
        while waiting.pop_front_if(|(_, cell)| is_done(cell)).is_some() {}
        waiting.front().map(|(id, _)| *id)
    }

    /// Answers the requests before `end`: the one for `decoded` with that chunk, and the others
    /// with empty ones.
    fn hand_over(&self, end: ChunkId, mut decoded: Option<(ChunkId, Chunk)>) {
        let waiting = &mut self.requests.lock().unpoisoned().waiting;
        while let Some((id, cell)) = waiting.pop_front_if(|(id, _)| *id < end) {
            let chunk = decoded.take_if(|(decoded, _)| *decoded == id).map(|(_, chunk)| chunk);
            if let Some(cell) = cell.upgrade() {
                let _ = cell.set(Ok(chunk.unwrap_or_default()));
            }
        }
    }

    /// A decoder that has no room is dropped once it is idle. The others then keep theirs, which
    /// under reads in rotation is better than dropping the one that was used longest ago.
    fn keep_within_budget(&self, head: &mut Reached) {
        let is_idle = self.first_wanted().is_none();
        let bytes =
            if let Decoding::At(_, decoder) = &head.state { decoder.memory_bytes() } else { 0 };
        if self.budget.try_hold(head.held_bytes, bytes) {
            head.held_bytes = bytes;
        } else if is_idle {
            self.budget.try_hold(std::mem::take(head).held_bytes, 0);
        }
    }
}

impl Drop for SharedDecoder {
    fn drop(&mut self) {
        self.budget.try_hold(self.head.lock().unpoisoned().held_bytes, 0);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Ten slices, of which slice 3 has two parts. Each chunk holds its own id.
    struct Counter(ChunkId);

    impl Decoder for Counter {
        fn next_chunk(&mut self) -> Result<Chunk> {
            let ChunkId { slice, part } = self.0;
            let continues = (slice, part) == (3, 0);
            self.0 = if continues {
                ChunkId { slice, part: 1 }
            } else {
                ChunkId { slice: slice + 1, part: 0 }
            };
            Ok(Chunk {
                bytes: vec![slice as u8, part as u8],
                continues,
                is_last: slice == 9,
                ..Chunk::default()
            })
        }

        fn memory_bytes(&self) -> u64 {
            100
        }
    }

    /// Decodes to a request's chunk, and counts the decoders that this opens.
    fn read(request: &ChunkRequest, opened: &Cell<u32>) -> Vec<u8> {
        let open = |_| {
            opened.set(opened.get() + 1);
            Ok((0, Box::new(Counter(ChunkId::default())) as Box<dyn Decoder>))
        };
        while !request.decode_towards(open, |last| assert_eq!(last.slice, 9)) {}
        request.chunk().unwrap().bytes.clone()
    }

    fn decoders(limit_bytes: u64) -> Decoders<u32> {
        Decoders::new(Budget::new(limit_bytes).into())
    }

    #[test]
    fn workers_in_any_order_and_readers_at_two_positions_need_one_decoder_each() {
        let (decoders, opened) = (decoders(1 << 20), Cell::new(0));
        let slices = [5, 0, 6, 1, 7, 2, 9, 10, 11];
        let requests = slices.map(|slice| decoders.request(0, ChunkId { slice, part: 0 }));
        for (request, slice) in requests.iter().zip(slices).rev() {
            assert_eq!(
                read(request, &opened),
                if slice < 10 { vec![slice as u8, 0] } else { vec![] }
            );
        }
        assert_eq!(opened.get(), 2);
    }

    #[test]
    fn parts_that_a_slice_lacks_are_empty_and_pass_nothing() {
        let (decoders, opened, mut held) = (decoders(1 << 20), Cell::new(0), Vec::new());
        for (slice, part) in [(3, 0), (3, 1), (3, 2), (3, 3), (4, 0), (4, 1), (5, 0)] {
            held.push(decoders.request(0, ChunkId { slice, part }));
            let exists = part == 0 || (slice, part) == (3, 1);
            let expected = if exists { vec![slice as u8, part as u8] } else { vec![] };
            assert_eq!(read(&held[held.len() - 1], &opened), expected);
        }
        assert_eq!(opened.get(), 1);
    }

    #[test]
    fn decoders_past_the_budget_are_opened_again_and_give_the_same() {
        // There is room for two of the three.
        let (decoders, opened, mut held) = (decoders(4 * 250), Cell::new(0), Vec::new());
        for (slice, key) in (0..3).flat_map(|slice| (0..3).map(move |key| (slice, key))) {
            held.push(decoders.request(key, ChunkId { slice, part: 0 }));
            assert_eq!(read(&held[held.len() - 1], &opened), [slice as u8, 0]);
        }
        assert_eq!(opened.get(), 2 + 3);
        held.clear();
        assert!(
            decoders.budget.try_hold(0, 200) && decoders.budget.try_hold(0, 50),
            "all was given back"
        );
    }
}
