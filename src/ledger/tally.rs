//! What a run of slots adds up to. A reader counts those it took, and the daemon those it wrote.

use serde_json::{Map, Value, json};

use super::Ledger;
use crate::state::SourceCursor;

/// The stage that a late batch was waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The batch was a ring's first, which also waits for the daemon to start and for a whole
    /// window.
    Start,
    Read,
    Tokenize,
    Pack,
    Expand,
}

/// A reader's waits for each [`Stage`], in nanoseconds.
#[derive(Clone, Copy, Default)]
pub struct Waits(pub [u64; Stage::ALL.len()]);

#[derive(Default)]
pub struct Tally {
    pub batches: u64,
    pub rows: u64,
    pub filler_rows: u64,
    pub tokens: u64,
    pub padding_tokens: u64,
    /// The tokens that the rows other than filler have room for.
    pub room: u64,
    pub ledger: Ledger,
    pub delivered_tokens: u64,
    pub passed_tokens: u64,
    pub buffered_tokens: u64,
    pub sources: Vec<SourceCursor>,
}

impl Stage {
    pub const ALL: [Self; 5] = [Self::Start, Self::Read, Self::Tokenize, Self::Pack, Self::Expand];

    pub fn name(self) -> &'static str {
        ["start", "read", "tokenize", "pack", "expand"][self as usize]
    }
}

impl Waits {
    /// The stage that cost the most, apart from starting.
    pub fn worst(&self) -> Option<Stage> {
        let stages = Stage::ALL[1..].iter().copied().filter(|&stage| self.0[stage as usize] > 0);
        stages.max_by_key(|&stage| self.0[stage as usize])
    }
}

impl Tally {
    /// Notes that the next slots come from another ring. That ring reads its window anew, so the
    /// buffered tokens count as passed over.
    pub fn leave_ring(&mut self) {
        self.passed_tokens += std::mem::take(&mut self.buffered_tokens);
    }

    /// The keys that `stats()` and `batchring status` share; docs/monitoring.md defines them.
    pub fn report(
        &self,
        paths: &[String],
        names: &[String],
        waits: Waits,
        seconds: f64,
    ) -> Map<String, Value> {
        let ratio = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        let all_sources = self.sources.iter().map(|cursor| cursor.tokens).sum();
        let source = |(index, path): (usize, &String)| {
            let SourceCursor { tokens, pass, .. } =
                self.sources.get(index).copied().unwrap_or_default();
            let share = ratio(tokens, all_sources);
            json!({"name": names.get(index), "path": path, "tokens": tokens, "share": share, "passes": pass})
        };
        let mut read = json!(self.ledger);
        read["delivered_tokens"] = self.delivered_tokens.into();
        read["buffered_tokens"] = self.buffered_tokens.into();
        read["passed_tokens"] = self.passed_tokens.into();
        let waited = waits.0.map(|nanoseconds| nanoseconds as f64 / 1e9);
        let by_stage = Stage::ALL.map(Stage::name).into_iter().zip(waited);
        let entries = [
            ("batches", self.batches.into()),
            ("rows", self.rows.into()),
            ("filler_rows", self.filler_rows.into()),
            ("tokens", self.tokens.into()),
            ("padding_tokens", self.padding_tokens.into()),
            ("fill", ratio(self.tokens, self.room).into()),
            ("tokens_per_s", (self.tokens as f64 / seconds.max(1e-9)).into()),
            ("wait_s", waited.iter().sum::<f64>().into()),
            ("wait_s_by_stage", by_stage.collect()),
            ("held_up_by", waits.worst().map(Stage::name).into()),
            ("read", read),
            ("sources", paths.iter().enumerate().map(source).collect()),
        ];
        entries.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
