//! How far off a sample's totals may be.
//!
//! A total is the sample's count for each byte, times all bytes. Its error is that of a ratio in a
//! sample of clusters, which follows from how much the clusters differ.

use serde::Serialize;

use crate::ledger::Counts;

/// The blocks of one lane come from the same files, and so are one cluster. With fewer lanes than
/// this, each is sampled in proportion to its size anyway, and the blocks are the clusters.
const MANY_LANES: usize = 8;

/// Student's t for 99%, by the degrees of freedom from 1 on. Real text has a few huge documents that
/// most samples miss, so on it such a range holds less often than that.
const T_99: [f64; 9] = [63.66, 9.92, 5.84, 4.6, 4.03, 3.71, 3.5, 3.36, 3.25];

/// The lowest and the highest total that is likely.
#[derive(Serialize)]
pub struct Ranges {
    pub documents: [u64; 2],
    pub tokens: [u64; 2],
    /// Whether some files were read from their starts, which says nothing certain of their ends.
    pub from_starts: bool,
}

/// A block of a sample, or a cluster of them.
pub struct Sampled {
    lane: usize,
    bytes: f64,
    /// Documents and tokens.
    counts: [f64; 2],
}

impl Sampled {
    pub fn new(lane: usize, bytes: u64, counts: &Counts) -> Self {
        Self { lane, bytes: bytes as f64, counts: [counts.documents as f64, counts.tokens as f64] }
    }
}

impl Ranges {
    /// `sample` has at least two blocks.
    pub fn of(mut sample: Vec<Sampled>, share_read: f64) -> Self {
        sample.sort_by_key(|block| block.lane);
        let lanes = sample.chunk_by(|a, b| a.lane == b.lane).filter(|it| it[0].lane > 0).count();
        sample.dedup_by(|block, cluster| {
            let joins = lanes >= MANY_LANES && block.lane > 0 && block.lane == cluster.lane;
            if joins {
                cluster.bytes += block.bytes;
                cluster.counts = [0, 1].map(|at| cluster.counts[at] + block.counts[at]);
            }
            joins
        });
        let clusters = sample.len() as f64;
        let t = T_99.get(sample.len() - 2).copied().unwrap_or(2.58 + 6.0 / (clusters - 1.0));
        let bytes: f64 = sample.iter().map(|it| it.bytes).sum();
        let [documents, tokens] = [0, 1].map(|at| {
            let read: f64 = sample.iter().map(|it| it.counts[at]).sum();
            let squares = sample.iter().map(|it| (it.counts[at] - it.bytes * read / bytes).powi(2));
            let variance = (1.0 - share_read) * squares.sum::<f64>() * clusters / (clusters - 1.0);
            let [low, high] = [-t, t].map(|t| (read + t * variance.sqrt()) / share_read);
            [low.max(read).floor() as u64, high.ceil() as u64]
        });
        Self { documents, tokens, from_starts: lanes > 0 }
    }
}
