//! The report as a page. The coordinates of its plots are worked out here.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::forecast::Forecast;
use super::render::estimate;
use super::report::Report;
use crate::cli::figures::brief;
use crate::cli::page;
use crate::error::Result;
use crate::job::Job;

const WIDTH: f64 = 420.0;
const HEIGHT: f64 = 150.0;
const MOST_LABELS: usize = 8;

pub fn write(path: &Path, job: &Job, report: &Report) -> Result<()> {
    let mut by_rule = BTreeMap::<_, Vec<_>>::new();
    for (file, rule) in report.files_passed_over.iter().zip(&report.passed_over_as) {
        by_rule.entry(rule).or_default().push(file);
    }
    let passed_over = by_rule.into_iter().map(|(rule, files)| (rule, rule.reason(), files));
    let values = json!({
        "command": "inspect", "sources": job.source_names(), "warnings": report.warnings,
        "report": report, "packing": job.packing, "estimate": estimate(report),
        "passed_over": Vec::from_iter(passed_over), "size": [WIDTH, HEIGHT],
        "lengths": lengths(report), "run": report.forecast.as_ref().map(run),
    });
    page::write(path, include_str!("../page/inspect.html"), values)
}

/// The histogram, on an axis of powers of two that reaches `seq_len` too.
fn lengths(Report { histogram, counts, seq_len, .. }: &Report) -> Option<Value> {
    let (power, limit) = (|len: u32| f64::from(len).log2(), *seq_len);
    let first = (power(histogram.first()?.max) - 1.0).min(power(limit).floor());
    let last = power(histogram.last()?.max).max(power(limit).ceil());
    let step = WIDTH / (last - first);
    let x = |power: f64| (power - first) * step;
    let shares = histogram.iter().map(|bin| {
        [bin.documents as f64 / counts.documents as f64, bin.tokens as f64 / counts.tokens as f64]
    });
    let most = shares.clone().flatten().fold(0.0, f64::max);
    let bars = histogram.iter().zip(shares).map(|(bin, [documents, tokens])| {
        [x(power(bin.max) - 1.0), y(documents / most), y(tokens / most)]
    });
    let powers = first.max(0.0) as u32..=last as u32;
    let labelled = powers.clone().step_by(powers.count().div_ceil(MOST_LABELS));
    Some(json!({
        "step": step, "limit": x(power(limit)), "bars": Vec::from_iter(bars),
        "columns": Vec::from_iter(labelled.map(|power| (x(power.into()), 1u64 << power))),
        "rows": ticks(100.0 * most, y, "%"),
    }))
}

/// For each source, the outline of its share and the line of its passes.
fn run(Forecast { tokens, phases, sources }: &Forecast) -> Value {
    let point =
        |at: u64, share: f64| format!("{:.1},{:.1} ", WIDTH * at as f64 / *tokens as f64, y(share));
    let most = sources.iter().filter_map(|source| source.passes).fold(1.0, f64::max);
    let (mut shares, mut passes, mut below) = (Vec::new(), Vec::new(), vec![0.0; phases.len()]);
    for (at, source) in sources.iter().enumerate() {
        let (mut upper, mut lower, mut line, mut given) =
            (Vec::new(), Vec::new(), point(0, 0.0), 0);
        for (phase, below) in phases.iter().zip(&mut below) {
            lower.extend([point(phase.start, *below), point(phase.end, *below)]);
            *below += phase.shares[at];
            upper.extend([point(phase.start, *below), point(phase.end, *below)]);
            given += phase.tokens_of(at);
            line += &point(phase.end, given as f64 / source.pass_tokens as f64 / most);
        }
        shares.push(String::from_iter(upper.into_iter().chain(lower.into_iter().rev())));
        passes.push(source.passes.map_or_else(String::new, |_| line));
    }
    json!({
        "shares": shares, "passes": passes, "columns": ticks(*tokens as f64, |share| WIDTH * share, ""),
        "share_rows": ticks(100.0, y, "%"), "pass_rows": ticks(most, y, ""),
    })
}

fn y(share: f64) -> f64 {
    HEIGHT * (1.0 - share)
}

/// Round numbers from 0 up to `most`, each with the place of its share of that.
fn ticks(most: f64, place: impl Fn(f64) -> f64, unit: &str) -> Vec<(f64, String)> {
    let size = 10f64.powf((most / 5.0).log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|factor| factor * size);
    let step = steps.into_iter().find(|step| most / step < 6.0).unwrap_or(10.0 * size);
    let numbers = (0..=(most / step + 1e-9) as u32).map(|count| f64::from(count) * step);
    numbers.map(|number| (place(number / most), brief(number) + unit)).collect()
}
