//! The mixing schedule: the next document comes from the source furthest behind its share.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::phases::Phases;
use super::portion::portion;

/// The point from which shares are counted: an epoch's start, or a replan.
pub struct Baseline {
    /// The tokens of the whole stream before it.
    pub clock: u64,
    /// What each source's count of tokens stood at.
    pub tokens: Vec<u64>,
}

/// Sources by the tokens given in this phase over their weight, lowest first, ties to the earlier.
///
/// It is rebuilt from the token counts alone, so a position needs to hold nothing else. That is why a
/// phase counts from what each source was due by its start, and not from what it had really given.
pub struct Schedule<'a> {
    phases: &'a Phases,
    baseline: Baseline,
    tokens: Vec<u64>,
    /// Whether each source has reached a limit.
    has_stopped: Vec<bool>,
    clock: u64,
    /// The clock's phase, or the next that has a source left.
    phase: usize,
    phase_end: u64,
    /// What each source's count would have stood at, at the phase's start, with exact shares.
    bases: Vec<u64>,
    /// The sum of the weights in the queue.
    all_weights: u64,
    /// The sources that have a weight in this phase, and have not stopped.
    queue: BinaryHeap<Reverse<(i128, usize)>>,
    /// Whether each source's next document has been postponed.
    has_waited: Vec<bool>,
}

impl<'a> Schedule<'a> {
    pub fn new(
        phases: &'a Phases,
        baseline: Baseline,
        tokens: Vec<u64>,
        has_stopped: Vec<bool>,
    ) -> Self {
        let given =
            tokens.iter().zip(&baseline.tokens).map(|(now, then)| now.saturating_sub(*then));
        let clock = baseline.clock + given.sum::<u64>();
        let (bases, queue, has_waited) = Default::default();
        let mut schedule = Self {
            phases,
            baseline,
            tokens,
            has_stopped,
            all_weights: 0,
            clock,
            phase: 0,
            phase_end: 0,
            bases,
            queue,
            has_waited,
        };
        schedule.enter_phase();
        schedule
    }

    /// Whether no source is left, in this phase or a later one.
    pub fn has_ended(&self) -> bool {
        self.queue.is_empty()
    }

    /// Takes a source out for good. Returns whether that makes a later phase begin at once.
    pub fn stop(&mut self, source: usize) -> bool {
        let phase = self.phase;
        self.has_stopped[source] = true;
        self.enter_phase();
        self.phase > phase
    }

    /// The source whose turn it is, unless the stream has ended.
    pub fn due(&self) -> usize {
        self.queue.peek().expect("a phase has a weight").0.1
    }

    /// The tokens that the whole stream has given.
    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// A source's share of the tokens in this phase.
    pub fn share(&self, source: usize) -> f64 {
        self.weight(self.phase, source) as f64 / self.all_weights.max(1) as f64
    }

    /// A source's exact share of `tokens` by this phase's weights, rounded down.
    pub fn part_of(&self, tokens: u64, source: usize) -> u64 {
        let phase = &self.phases[self.phase];
        portion(tokens, phase.weights[source], phase.all_weights)
    }

    /// The tokens that a source has given since the baseline.
    pub fn given(&self, source: usize) -> u64 {
        self.tokens[source].saturating_sub(self.baseline.tokens[source])
    }

    /// Puts the due source's turn back until its share has grown by `tokens`, and returns true. If
    /// that has been done for this turn already, it returns false.
    pub fn postpone(&mut self, tokens: u64) -> bool {
        let source = self.due();
        if std::mem::replace(&mut self.has_waited[source], true) {
            return false;
        }
        let progress = self.progress(source, tokens);
        self.queue.peek_mut().expect("a phase has a weight").0.0 = progress;
        true
    }

    /// Records that the due source has given `tokens` more.
    pub fn advance(&mut self, tokens: u64) {
        let source = self.due();
        self.tokens[source] += tokens;
        self.clock += tokens;
        self.has_waited[source] = false;
        if self.clock >= self.phase_end {
            self.enter_phase();
        } else if self.queue.len() > 1 {
            let progress = self.progress(source, 0);
            self.queue.peek_mut().expect("a phase has a weight").0.0 = progress;
        }
    }

    fn enter_phase(&mut self) {
        let (sources, by_clock) = (0..self.tokens.len(), self.phases.index_at(self.clock));
        let is_left = |&phase: &usize| sources.clone().any(|it| self.weight(phase, it) > 0);
        self.phase = (by_clock..self.phases.len()).find(is_left).unwrap_or(by_clock);
        self.phase_end = self.phases.end_of(self.phase);

        let given = sources.clone().map(|it| self.has_stopped[it].then(|| self.given(it)));
        let stretches = self.phases.stretches(self.baseline.clock, given.collect());
        self.bases.clone_from(&self.baseline.tokens);
        for earlier in stretches.take_while(|stretch| stretch.phase < self.phase) {
            self.bases.iter_mut().zip(earlier.tokens).for_each(|(base, due)| *base += due);
        }
        self.has_waited = vec![false; self.tokens.len()];
        self.all_weights = sources.clone().map(|source| self.weight(self.phase, source)).sum();
        let weighted = sources.filter(|&source| self.weight(self.phase, source) > 0);
        self.queue = weighted.map(|source| Reverse((self.progress(source, 0), source))).collect();
    }

    fn weight(&self, phase: usize, source: usize) -> u64 {
        if self.has_stopped[source] { 0 } else { self.phases[phase].weights[source] }
    }

    /// The source's key in the queue, if it had given `more` tokens.
    fn progress(&self, source: usize, more: u64) -> i128 {
        let given = i128::from(self.tokens[source] + more) - i128::from(self.bases[source]);
        (given << 64) / i128::from(self.phases[self.phase].weights[source])
    }
}

#[cfg(test)]
mod tests {
    use super::super::phases::Phase;
    use super::super::random::{Purpose, Rng};
    use super::*;

    #[test]
    fn each_source_stays_near_its_due_through_every_phase_and_any_count_resumes() {
        const LONGEST: u64 = 300;
        let phases = Phases::new([
            (0, vec![0.001, 0.2, 0.3, 0.499]),
            (700_000, vec![5.0, 0.0, 1.0, 0.0]),
            (700_100, vec![5.0, 0.0, 1.0, 1.0]),
            (2_000_000, vec![0.0, 1.0, 0.0, 1.0]),
        ]);
        let baseline = || Baseline { clock: 50_000, tokens: vec![0, 9_000, 0, 77] };
        let mut tokens = baseline().tokens;
        let at = |tokens: &[u64]| Schedule::new(&phases, baseline(), tokens.into(), vec![false; 4]);
        let mut schedule = at(&tokens);
        let mut rng = Rng::new(0, Purpose::Documents, &[]);
        for _ in 0..20_000 {
            let (source, len) = (schedule.due(), 1 + rng.below(LONGEST));
            assert_eq!(at(&tokens).due(), source);
            assert!(schedule.share(source) > 0.0);
            tokens[source] += len;
            schedule.advance(len);
            for source in 0..4 {
                let due_in = |(at, phase): (usize, &Phase)| {
                    let end = phases.end_of(at).min(schedule.clock());
                    let tokens = end.saturating_sub(phase.start.max(50_000));
                    portion(tokens, phase.weights[source], phase.all_weights)
                };
                let due: u64 = phases.iter().enumerate().map(due_in).sum();
                assert!((tokens[source] - baseline().tokens[source]).abs_diff(due) < 4 * LONGEST);
            }
        }
    }
}
