//! Sequences to replicas and micro-batches of even cost, in place of Hetu's integer programs.
//!
//! It has no time limit and no floating point, so every rank arrives at the same plan.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::Deserialize;

use crate::compat::reply::CompatReply;
use crate::error::{Result, fail};
use crate::pack::{Deal, Segment, attention_cost, best_fit};

/// How many partners the costliest pack tries before the plan counts as finished, and how many
/// members of a pack are tried. Both keep planning near n log n.
const PARTNERS: usize = 16;
const MEMBERS: usize = 64;

#[derive(Deserialize)]
pub struct Planner {
    /// The tokens that a pack may hold.
    capacity: u32,
    replicas: usize,
    /// How many packs each replica gets. `None` gives each as few as it needs.
    micro_batches: Option<usize>,
    /// A sequence of `s` tokens costs `s * (s + token_cost)`.
    token_cost: u32,
}

/// Sequences, each a segment whose `document` is its row of the batch.
type Pack = Vec<Segment>;

impl Planner {
    /// `lengths` are the rows' before the shift. Replies with each row's replica and micro-batch,
    /// or -1 for a row that has nothing to train on.
    pub fn plan(&self, lengths: &[u32]) -> Result<CompatReply> {
        let trainable = (0..).zip(lengths).filter(|&(_, &len)| len > 1);
        let sequences: Pack = trainable.map(|(row, &len)| Segment::new(row, 0, len - 1)).collect();
        if let Some(long) = sequences.iter().find(|sequence| sequence.len > self.capacity) {
            fail!(
                Settings,
                "row {} gives {} inputs, and a pack holds {}: raise max_seqlen, or cut the row",
                long.document,
                long.len,
                self.capacity
            );
        }
        let least = self.replicas * self.micro_batches.unwrap_or(1);
        if sequences.len() < least {
            fail!(
                Settings,
                "{} rows of two or more tokens cannot fill {least} micro-batches: \
                 use a larger batch, or fewer replicas or micro_batches",
                sequences.len()
            );
        }
        let replicas = match self.micro_batches {
            Some(each) => self.equally_many_packs(&sequences, each)?,
            None => self.fewest_packs(&sequences),
        };
        let [mut replica_of, mut pack_of] = [(); 2].map(|()| vec![-1; lengths.len()]);
        for (replica, packs) in (0i64..).zip(&replicas) {
            for (number, pack) in (0i64..).zip(packs) {
                for row in pack.iter().map(|sequence| sequence.document as usize) {
                    (replica_of[row], pack_of[row]) = (replica, number);
                }
            }
        }
        Ok(CompatReply::default().with(replica_of).with(pack_of))
    }

    /// Evens out the replicas first, and then each one's packs.
    fn fewest_packs(&self, sequences: &[Segment]) -> Vec<Vec<Pack>> {
        let mut shares = self.spread(sequences, self.replicas, u64::MAX).expect("there is room");
        self.even_out(&mut shares, u64::MAX);
        let packed = |share: &Pack| {
            let tight = self.tight_packs(share);
            self.even_packs(share, tight.len(), tight)
        };
        shares.iter().map(packed).collect()
    }

    /// Evens out all packs first, and then deals them as the daemon deals rows.
    fn equally_many_packs(&self, sequences: &[Segment], each: usize) -> Result<Vec<Vec<Pack>>> {
        let (tight, count) = (self.tight_packs(sequences), self.replicas * each);
        if tight.len() > count {
            let needed = tight.len().div_ceil(self.replicas);
            fail!(
                Settings,
                "micro_batches is {each}, and these rows need {needed} on each replica"
            );
        }
        let packs = self.even_packs(sequences, count, tight);
        let costs: Vec<u64> = packs.iter().map(|pack| self.cost(pack) as u64).collect();
        let deal = Deal { world_size: self.replicas, micro_steps: 1, micro_batch_size: each };
        let dealt =
            |replica| deal.balanced(replica, &costs).into_iter().map(|at| packs[at].clone());
        Ok((0..self.replicas).map(|replica| dealt(replica).collect()).collect())
    }

    fn tight_packs(&self, sequences: &[Segment]) -> Vec<Pack> {
        let rows = best_fit(sequences, self.capacity);
        (0..rows.len()).map(|row| rows.row(row).to_vec()).collect()
    }

    /// Exactly `count` packs, none empty. `tight` is a packing into no more than that.
    fn even_packs(&self, sequences: &[Segment], count: usize, mut tight: Vec<Pack>) -> Vec<Pack> {
        let mut packs = self.spread(sequences, count, self.capacity.into()).unwrap_or_else(|| {
            let mut donor = 0;
            while tight.len() < count {
                match tight[donor].len() {
                    1 => donor += 1,
                    _ => {
                        let moved = tight[donor].split_off(1);
                        tight.push(moved);
                    }
                }
            }
            tight
        });
        self.even_out(&mut packs, self.capacity.into());
        packs
    }

    /// Gives each sequence, longest first, to the cheapest of `count` groups that has room for it.
    fn spread(&self, sequences: &[Segment], count: usize, capacity: u64) -> Option<Vec<Pack>> {
        let mut longest_first = sequences.to_vec();
        longest_first.sort_by_key(|sequence| Reverse(sequence.len));
        let mut groups = vec![Pack::new(); count];
        let mut by_cost: BTreeSet<_> = (0..count).map(|group| (0, capacity, group)).collect();
        // Groups too full for the current length wait here for a shorter one.
        let mut by_room = BTreeSet::new();
        for sequence in longest_first {
            let len = u64::from(sequence.len);
            let roomy = by_room.split_off(&(len, 0, 0));
            by_cost.extend(roomy.into_iter().map(|(room, cost, group)| (cost, room, group)));
            loop {
                let (cost, room, group) = by_cost.pop_first()?;
                if room >= len {
                    groups[group].push(sequence);
                    by_cost.insert((cost + self.cost(&[sequence]), room - len, group));
                    break;
                }
                by_room.insert((room, cost, group));
            }
        }
        Some(groups)
    }

    /// Moves and swaps sequences out of the costliest group for as long as that lowers its cost.
    fn even_out(&self, groups: &mut [Pack], capacity: u64) {
        let mut by_cost: BTreeSet<_> = groups.iter().map(|it| self.cost(it)).zip(0..).collect();
        for _ in 0..4 * groups.len() {
            let Some((high, from)) = by_cost.pop_last() else { return };
            let trade = by_cost.iter().take(PARTNERS).find_map(|&(low, to): &(u128, usize)| {
                Some((low, to, self.best_trade(&groups[from], &groups[to], high - low, capacity)?))
            });
            let Some((low, to, (given, taken))) = trade else { return };
            let given = groups[from].swap_remove(given);
            let taken = taken.map(|taken| groups[to].swap_remove(taken));
            groups[from].extend(taken);
            groups[to].push(given);
            by_cost.remove(&(low, to));
            by_cost.extend([from, to].map(|group| (self.cost(&groups[group]), group)));
        }
    }

    /// The member of `from` to give, and any of `to` to take back, that bring the two groups' costs
    /// closest. Less than the `gap` between those changes hands, so no group is left empty.
    fn best_trade(
        &self,
        from: &[Segment],
        to: &[Segment],
        gap: u128,
        capacity: u64,
    ) -> Option<(usize, Option<usize>)> {
        let room = capacity - tokens(to);
        let tried = |pack: &[Segment]| (0..pack.len()).step_by(pack.len().div_ceil(MEMBERS));
        let takes = || tried(to).map(Some).chain([None]);
        let trades = tried(from).flat_map(|given| takes().map(move |taken| (given, taken)));
        let gap_after = |(given, taken): (usize, Option<usize>)| {
            let (out, back) = (&from[given..=given], taken.map_or(&[][..], |at| &to[at..=at]));
            let moved = self.cost(out).checked_sub(self.cost(back))?;
            let helps = 0 < moved && moved < gap && tokens(out) - tokens(back) <= room;
            helps.then(|| (gap.abs_diff(2 * moved), (given, taken)))
        };
        trades.filter_map(gap_after).min().map(|(_, trade)| trade)
    }

    fn cost(&self, sequences: &[Segment]) -> u128 {
        let attention: u128 = sequences.chunks(1).map(|one| u128::from(attention_cost(one))).sum();
        attention + u128::from(tokens(sequences)) * u128::from(self.token_cost)
    }
}

fn tokens(sequences: &[Segment]) -> u64 {
    sequences.iter().map(|sequence| u64::from(sequence.len)).sum()
}
