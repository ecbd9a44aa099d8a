//! Daemons in Prometheus's text format.

use std::collections::BTreeMap;

use serde_json::Value;

use super::values::{list, text};
use crate::text::printable;

/// A metric's name after `batchring_`, and its help. Those that end in `_total` are counters.
type Metric = (&'static str, &'static str);

const OF_DAEMON: [(&str, Metric); 3] = [
    ("uptime_s", ("uptime_seconds", "Time since the daemon started")),
    ("memory_bytes", ("memory_bytes", "The daemon's resident memory")),
    ("workers", ("workers", "Tokenizing threads")),
];
const OF_NETWORK: [(&str, Metric); 4] = [
    ("bytes", ("network_bytes_total", "Bytes that the daemon has downloaded")),
    ("requests", ("network_requests_total", "Requests that the daemon has made")),
    ("retries", ("network_retries_total", "Requests that were made again after a fault")),
    ("wait_s", ("network_wait_seconds_total", "Time during which a read waited for the network")),
];
const OF_CACHE: [(&str, Metric); 5] = [
    ("hits", ("cache_hits_total", "Entries that the daemon has found in its cache")),
    ("misses", ("cache_misses_total", "Entries that it has had to make")),
    ("damaged", ("cache_damaged_total", "Entries that could not be read, and were removed")),
    ("read_bytes", ("cache_read_bytes_total", "Bytes that it has read from its cache")),
    ("written_bytes", ("cache_written_bytes_total", "Bytes that it has written there")),
];
const OF_READER: [(&str, Metric); 7] = [
    ("batches", ("reader_batches_total", "Batches built for the reader")),
    ("tokens", ("reader_tokens_total", "Tokens in them, without padding")),
    ("fill", ("reader_fill_ratio", "The share of tokens in rows that are not filler")),
    ("ready", ("reader_ready_slots", "Batches that wait in the ring")),
    ("slots", ("reader_slots", "The ring's size")),
    ("epoch", ("reader_epoch", "The epoch of the last batch built")),
    ("step", ("reader_step", "The step of the last batch built")),
];
const OF_SOURCE: [(&str, Metric); 3] = [
    ("tokens", ("source_tokens", "Tokens that a source has given in this epoch")),
    ("share", ("source_share_ratio", "A source's share of this epoch's tokens")),
    ("passes", ("source_passes", "Completed passes over a source in this epoch")),
];
const UP: Metric = ("up", "1 if the daemon answers");
const WORK: Metric = ("work_seconds_total", "Time that the daemon has spent in each stage");
const WAIT: Metric =
    ("reader_wait_seconds_total", "Time that the reader has waited for each stage");
const LEDGER: Metric = ("reader_ledger", "What was read for the reader's steps, and its fate");

/// The format wants each metric's samples together.
#[derive(Default)]
struct Samples(BTreeMap<Metric, String>);

pub fn render(daemons: &[Value]) -> String {
    let mut samples = Samples::default();
    for daemon in daemons {
        let labels = label("daemon", &daemon["pid"]);
        samples.add(UP, &labels, &u8::from(daemon["answers"] != false).into());
        samples.add_keys(&OF_DAEMON, &labels, daemon);
        samples.add_keys(&OF_NETWORK, &labels, &daemon["network"]);
        samples.add_keys(&OF_CACHE, &labels, &daemon["cache"]);
        samples.add_each(WORK, &labels, "stage", &daemon["work_s_by_stage"]);
        for reader in list(&daemon["readers"]) {
            let own = [("reader", "id"), ("rank", "rank"), ("expand_on", "expand_on")];
            let labels =
                format!("{labels},{}", own.map(|(name, key)| label(name, &reader[key])).join(","));
            samples.add_keys(&OF_READER, &labels, reader);
            samples.add_each(WAIT, &labels, "stage", &reader["wait_s_by_stage"]);
            samples.add_each(LEDGER, &labels, "count", &reader["read"]);
            for (index, source) in list(&reader["sources"]).iter().enumerate() {
                let own = ["name", "path"].map(|key| label(key, &source[key])).join(",");
                let labels = format!("{labels},source=\"{index}\",{own}");
                samples.add_keys(&OF_SOURCE, &labels, source);
            }
        }
    }
    let family = |((name, help), samples): (Metric, String)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP batchring_{name} {help}\n# TYPE batchring_{name} {kind}\n{samples}")
    };
    samples.0.into_iter().map(family).collect()
}

impl Samples {
    fn add(&mut self, metric: Metric, labels: &str, value: &Value) {
        if value.is_number() {
            *self.0.entry(metric).or_default() +=
                &format!("batchring_{}{{{labels}}} {value}\n", metric.0);
        }
    }

    fn add_keys(&mut self, metrics: &[(&str, Metric)], labels: &str, object: &Value) {
        metrics.iter().for_each(|&(key, metric)| self.add(metric, labels, &object[key]));
    }

    /// One sample for each key of `object`, which becomes the label `name`.
    fn add_each(&mut self, metric: Metric, labels: &str, name: &str, object: &Value) {
        for (key, value) in object.as_object().into_iter().flatten() {
            self.add(metric, &format!("{labels},{}", label(name, &key.as_str().into())), value);
        }
    }
}

fn label(name: &str, value: &Value) -> String {
    format!("{name}=\"{}\"", printable(&text(value)).replace('\\', "\\\\").replace('"', "\\\""))
}
