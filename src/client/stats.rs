//! A reader's counters. They follow what was returned, and outlive the daemon.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::attachment::Attachment;
use crate::job::ExpandOn;
use crate::ledger::{CacheCounts, Repeats, Stage, Tally, Traffic, Waits};
use crate::protocol::About;
use crate::ring::RingSpec;

/// A trainer is starved if within one period it waits this long, and a tenth of the time.
const STARVED_AFTER: Duration = Duration::from_secs(5);
const PERIOD: Duration = Duration::from_secs(600);

/// How the reader's last ring came to be.
pub struct Setup {
    pub about: About,
    pub ring: RingSpec,
    expand_on: ExpandOn,
    is_pinned: bool,
}

pub struct Stats {
    pub tally: Tally,
    pub waits: Waits,
    /// The daemon's, as of the last batch.
    pub traffic: Traffic,
    pub cache: CacheCounts,
    pub copied_batches: u64,
    pub skipped_steps: u64,
    pub repeats: Repeats,
    pub restarts: u64,
    opened: Instant,
    /// This period's start and its waits; `None` once the user has been warned.
    hunger: Option<(Instant, Duration)>,
}

impl Setup {
    pub fn of(attachment: &Attachment) -> Self {
        Self {
            about: attachment.about.clone(),
            ring: attachment.spec.clone(),
            expand_on: attachment.options.settings.placement.expand_on,
            is_pinned: attachment.is_pinned(),
        }
    }
}

impl Stats {
    pub fn new() -> Self {
        let (opened, tally, waits) = (Instant::now(), Tally::default(), Waits::default());
        let hunger = Some((opened, Duration::ZERO));
        Self {
            tally,
            waits,
            traffic: Traffic::default(),
            cache: CacheCounts::default(),
            copied_batches: 0,
            skipped_steps: 0,
            repeats: Repeats::default(),
            restarts: 0,
            opened,
            hunger,
        }
    }

    /// Counts a wait that has ended. Returns the one warning that the trainer is starved.
    pub fn add_wait(&mut self, stage: Stage, waited: Duration, setup: &Setup) -> Option<String> {
        self.waits.0[stage as usize] += waited.as_nanos() as u64;
        let (start, sum) = self.hunger.as_mut()?;
        if stage == Stage::Start || start.elapsed() > PERIOD + waited {
            (*start, *sum) = (Instant::now(), Duration::ZERO);
            return None;
        }
        *sum += waited;
        let (waited, elapsed) = (*sum, start.elapsed());
        if waited < STARVED_AFTER || 10 * waited < elapsed {
            return None;
        }
        self.hunger = None;
        let cure = match self.waits.worst()? {
            Stage::Tokenize => format!(
                "tokenizing. Give the daemon more cores (it has {} workers), or run \
                 `batchring prepare` once",
                setup.about.workers
            ),
            Stage::Read if self.traffic.wait_ns > 0 => "the network. Run nearer to the data, and \
                                                        prefer compressed or Parquet shards"
                .to_owned(),
            Stage::Read => "reading the files. Put them on a faster disk, divide large compressed \
                            ones, or run `batchring prepare` once"
                .to_owned(),
            Stage::Pack => "packing many short documents. Try packing \"concat\"".to_owned(),
            _ => "building the fields. Ask for fewer, above all for no dense_mask on the CPU, and \
                  leave the daemon a core"
                .to_owned(),
        };
        let (waited, elapsed) = (waited.as_secs_f64(), elapsed.as_secs_f64());
        Some(format!(
            "the trainer waited for data for {waited:.0} of {elapsed:.0} s, held up by {cure}"
        ))
    }

    /// `ready` is the number of batches that wait in the ring.
    pub fn report(&self, Setup { about, ring, expand_on, is_pinned }: &Setup, ready: u64) -> Value {
        let mut report = json!({
            "fingerprint": about.identity.fingerprint.id(),
            "vocab_size": about.vocab_size,
            "pad_id": about.pad_id,
            "daemon_pid": about.daemon_pid,
            "log": about.log,
            "workers": about.workers,
            "expand_on": expand_on,
            "pinned": is_pinned,
            "ring_backing": if ring.name.is_some() { "named" } else { "memfd" },
            "slots": ring.slots,
            "ready": ready,
            "files": about.files,
            "files_passed_over": about.files_passed_over,
            "warnings": about.warnings,
            "copied_batches": self.copied_batches,
            "skipped_steps": self.skipped_steps,
            "repeated_on_resume": self.repeats,
        "restarts": self.restarts,
            "network": self.traffic.report(),
            "cache": self.cache,
            "commits": about.identity.commits,
        });
        let counts = self.tally.report(
            &about.paths,
            &Vec::from_iter(about.saved_sources.iter().map(|source| source.name.clone())),
            self.waits,
            self.opened.elapsed().as_secs_f64(),
        );
        counts.into_iter().for_each(|(name, value)| report[name] = value);
        report
    }
}
