//! Hetu's greedy grouping, in O(n log n).

/// The earliest unused sequence opens a pack, and a sweep from the last to the first adds each
/// one that still fits. No length may be above `capacity`.
///
/// The room only shrinks, so whatever a sweep passes over cannot fit later in that sweep: its next
/// pick is always the last unused sequence that fits.
pub fn sweep(lengths: &[u32], capacity: u32) -> Vec<Vec<usize>> {
    let mut unused = Unused::new(lengths);
    let mut packs = Vec::new();
    for opener in 0..lengths.len() {
        let (mut pack, mut room) = (Vec::new(), capacity);
        let mut next = unused.contains(opener).then_some(opener);
        while let Some(index) = next {
            unused.remove(index);
            pack.push(index);
            room -= lengths[index];
            next = unused.last_within(room);
        }
        if !pack.is_empty() {
            packs.push(pack);
        }
    }
    packs
}

/// A binary tree over the sequences. Node `n` holds the shortest length under `2n` and `2n + 1`.
struct Unused {
    shortest: Vec<u32>,
    first_leaf: usize,
}

const USED: u32 = u32::MAX;

impl Unused {
    fn new(lengths: &[u32]) -> Self {
        let first_leaf = lengths.len().next_power_of_two();
        let mut shortest = vec![USED; 2 * first_leaf];
        shortest[first_leaf..][..lengths.len()].copy_from_slice(lengths);
        for node in (1..first_leaf).rev() {
            shortest[node] = shortest[2 * node].min(shortest[2 * node + 1]);
        }
        Self { shortest, first_leaf }
    }

    fn contains(&self, index: usize) -> bool {
        self.shortest[self.first_leaf + index] != USED
    }

    fn remove(&mut self, index: usize) {
        let mut node = self.first_leaf + index;
        self.shortest[node] = USED;
        while node > 1 {
            node /= 2;
            self.shortest[node] = self.shortest[2 * node].min(self.shortest[2 * node + 1]);
        }
    }

    fn last_within(&self, room: u32) -> Option<usize> {
        (self.shortest[1] <= room).then(|| {
            let mut node = 1;
            while node < self.first_leaf {
                node = 2 * node + usize::from(self.shortest[2 * node + 1] <= room);
            }
            node - self.first_leaf
        })
    }
}
