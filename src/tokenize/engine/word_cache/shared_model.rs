//! The shared table under loom: no thread may get ids that are not its word's.
//!
//! The model is also run with each ordering relaxed in turn, to show that it would notice.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use loom::thread;

use super::*;

/// A slot has a header, a word of one cell, and one cell of ids.
const CELLS: usize = 3;

/// The operations of the table that have an ordering.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ordered {
    HeaderLoad,
    ReaderFence,
    Claim,
    WriterFence,
    HeaderStore,
}

struct ModelCell {
    value: loom::sync::atomic::AtomicU64,
    relaxed: Option<Ordered>,
}

impl ModelCell {
    fn order_of(&self, operation: Ordered, order: Ordering) -> Ordering {
        if self.relaxed == Some(operation) { Relaxed } else { order }
    }
}

impl AtomicCell for ModelCell {
    fn load(&self, order: Ordering) -> u64 {
        self.value.load(self.order_of(Ordered::HeaderLoad, order))
    }

    fn store(&self, value: u64, order: Ordering) {
        self.value.store(value, self.order_of(Ordered::HeaderStore, order));
    }

    fn replace(&self, old: u64, new: u64, order: Ordering) -> bool {
        self.value.compare_exchange(old, new, self.order_of(Ordered::Claim, order), Relaxed).is_ok()
    }

    fn fence(&self, order: Ordering) {
        let operation = if order == Acquire { Ordered::ReaderFence } else { Ordered::WriterFence };
        if self.order_of(operation, order) != Relaxed {
            loom::sync::atomic::fence(order);
        }
    }
}

/// One pair of slots. A word is one byte, so that only its version tells one header from another.
struct ModelTable {
    pairs: [[[ModelCell; CELLS]; 2]; 1],
    gave_wrong_ids: Arc<AtomicBool>,
}

impl ModelTable {
    fn slots(&self) -> Slots<'_, CELLS, ModelCell> {
        Slots { pairs: &self.pairs, stored: None }
    }

    fn set(&self, word: u8) {
        self.slots().set(0, (&[word; READABLE_BYTES], 1), 1, &[word.into()]);
    }

    fn get(&self, word: u8) -> bool {
        let mut cells = [0; CELLS];
        let count = self.slots().get::<1>(0, (&[word; READABLE_BYTES], 1), &mut cells);
        let is_wrong = count.is_some_and(|count| (count, cells[0]) != (1, word.into()));
        self.gave_wrong_ids.fetch_or(is_wrong, Relaxed);
        count.is_some()
    }
}

/// Returns whether any execution gives wrong ids. The first slot starts with the word `a`. The second
/// has a word that came again, so new words go to the first.
fn can_give_wrong_ids(relaxed: Option<Ordered>, scenario: fn(&Arc<ModelTable>)) -> bool {
    let gave_wrong_ids = Arc::new(AtomicBool::new(false));
    let (mut model, flag) = (loom::model::Builder::new(), gave_wrong_ids.clone());
    model.preemption_bound = Some(3);
    model.check(move || {
        let cell = |_| ModelCell { value: 0.into(), relaxed };
        let pairs = [std::array::from_fn(|_| std::array::from_fn(cell))];
        let table = Arc::new(ModelTable { pairs, gave_wrong_ids: flag.clone() });
        table.set(b'a');
        table.set(b'z');
        assert!(table.get(b'z'));
        scenario(&table);
    });
    gave_wrong_ids.load(Relaxed)
}

/// Runs `work` while another thread stores the word `b`.
fn beside_a_writer(table: &Arc<ModelTable>, work: impl FnOnce() + 'static) {
    let for_writer = table.clone();
    let threads = [thread::spawn(move || for_writer.set(b'b')), thread::spawn(work)];
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

fn read_beside_a_writer<const WORD: u8>(table: &Arc<ModelTable>) {
    let for_reader = table.clone();
    beside_a_writer(table, move || _ = for_reader.get(WORD));
    // A reader marks a word that came again, which must not bring back a header that was replaced.
    table.get(b'a');
    table.get(b'b');
}

#[test]
fn a_reader_of_the_old_word_never_gets_the_new_ids() {
    let scenario = read_beside_a_writer::<b'a'>;
    assert!(!can_give_wrong_ids(None, scenario));
    assert!(can_give_wrong_ids(Some(Ordered::ReaderFence), scenario));
    assert!(can_give_wrong_ids(Some(Ordered::WriterFence), scenario));
}

#[test]
fn a_reader_of_the_new_word_never_gets_the_old_ids() {
    let scenario = read_beside_a_writer::<b'b'>;
    assert!(!can_give_wrong_ids(None, scenario));
    assert!(can_give_wrong_ids(Some(Ordered::HeaderLoad), scenario));
    assert!(can_give_wrong_ids(Some(Ordered::HeaderStore), scenario));
}

#[test]
fn two_writers_leave_one_whole_word() {
    let scenario = |table: &Arc<ModelTable>| {
        let for_writer = table.clone();
        beside_a_writer(table, move || for_writer.set(b'c'));
        let is_there = [b'b', b'c'].map(|word| table.get(word));
        assert!(is_there.contains(&true) || table.pairs[0][0][0].relaxed.is_some());
    };
    assert!(!can_give_wrong_ids(None, scenario));
    assert!(can_give_wrong_ids(Some(Ordered::Claim), scenario));
}
