//! The report as text for a terminal.

use indicatif::DecimalBytes;

use super::forecast::Forecast;
use super::ranges::Ranges;
use super::report::{Lengths, Report};
use crate::cli::columns::align;
use crate::cli::figures::{count, percent};
use crate::cli::rows;
use crate::text::printable;

const FILES_SHOWN: usize = 8;
const BAR_CHARS: u64 = 30;

pub fn render(report: &Report) -> String {
    let bad = report.bad_record_messages.iter().map(|example| format!("bad record: {example}"));
    let warnings = report.warnings.iter().map(|warning| format!("warning: {}", warning.message));
    let mut sections = vec![files(report), totals(report), rows::spellings(&report.spellings)];
    if let Some(lengths) = &report.lengths {
        sections.extend([histogram(report, lengths), packings(report)]);
    }
    if let Some(forecast) = &report.forecast {
        sections.extend([phases(forecast), source_uses(forecast)]);
    }
    sections.extend([bad.collect(), warnings.collect()]);
    sections.retain(|lines| !lines.is_empty());
    sections.iter().map(|lines| lines.join("\n") + "\n").collect::<Vec<_>>().join("\n")
}

fn files(report: &Report) -> Vec<String> {
    let bytes = DecimalBytes(report.files.iter().map(|file| file.bytes).sum());
    let taken = report
        .files
        .iter()
        .map(|file| format!("{} ({}; {})", file.path, file.format, DecimalBytes(file.bytes)));
    let mut lines =
        listed(format!("Files taken: {}, {bytes}", count(report.files.len() as u64)), taken);
    if !report.files_passed_over.is_empty() {
        let title = format!("Files passed over: {}", count(report.files_passed_over.len() as u64));
        let files = report.files_passed_over.iter().zip(&report.passed_over_as);
        lines.extend(listed(title, files.map(|(path, rule)| format!("{path} ({})", rule.name()))));
    }
    lines
}

fn listed(title: String, items: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let more = (items.len() > FILES_SHOWN).then(|| "  ... (--json lists all)".to_owned());
    let shown = items.take(FILES_SHOWN).map(|item| format!("  {}", printable(&item)));
    std::iter::once(title).chain(shown).chain(more).collect()
}

fn totals(report: &Report) -> Vec<String> {
    let counts = &report.counts;
    let totals = [
        ("documents", counts.documents),
        ("tokens", counts.tokens),
        ("trained tokens", report.trained_tokens),
        ("empty documents", counts.empty_documents),
        ("bad records", counts.bad_records),
        ("repaired records", counts.repaired_records),
    ];
    let left_out = [
        ("filtered records", counts.filtered_records),
        ("held-out records", counts.held_out_records),
        ("rejected records", counts.rejected_records),
        ("excluded documents", counts.excluded_documents),
        ("unkept tokens", report.unkept_tokens),
    ];
    let totals = totals.into_iter().chain(left_out.into_iter().filter(|(_, total)| *total > 0));
    let table =
        align(&Vec::from_iter(totals.map(|(name, total)| [name.to_owned(), count(total)])), 1);
    [estimate(report), table].concat()
}

/// Sentences that say how sure a sample's figures are.
pub fn estimate(Report { share_read, ranges, .. }: &Report) -> Vec<String> {
    let Some(Ranges { documents, tokens, from_starts }) = ranges else { return Vec::new() };
    let [documents, tokens] = [documents, tokens].map(|range| range.map(count).join(" to "));
    let mut lines = vec![
        format!("Estimated from {:.2}% of the bytes.", 100.0 * share_read),
        format!("Most likely there are {documents} documents and {tokens} tokens."),
    ];
    let caveat =
        "Some files can only be read from their starts, and this assumes that they go on alike.";
    lines.extend(from_starts.then(|| caveat.into()));
    lines
}

fn histogram(
    report: &Report,
    Lengths { min, median, mean, p90, p99, max }: &Lengths,
) -> Vec<String> {
    let mut rows = vec![["length", "documents", "of tokens"].map(String::from)];
    rows.extend(report.histogram.iter().map(|bin| {
        let share = 100.0 * bin.tokens as f64 / report.counts.tokens as f64;
        [format!("{} to {}", bin.min, bin.max), count(bin.documents), format!("{share:.1}%")]
    }));
    let mut lines = align(&rows, 1);
    let most = report.histogram.iter().map(|bin| bin.documents).max().unwrap_or(1);
    for (line, bin) in lines[1..].iter_mut().zip(&report.histogram).filter(|at| at.1.documents > 0)
    {
        *line += &format!("  {}", "#".repeat((bin.documents * BAR_CHARS).div_ceil(most) as usize));
    }
    let summary =
        format!("min {min}, median {median}, mean {mean:.0}, p90 {p90}, p99 {p99}, max {max}");
    lines.insert(0, format!("Tokens a document: {summary}"));
    lines
}

fn packings(Report { packings, seq_len, global_batch_size, .. }: &Report) -> Vec<String> {
    let titles = ["packing", "rows", "steps", "fill", "documents cut", "dropped", "tokens lost"];
    let mut rows = vec![titles.map(String::from)];
    rows.extend(packings.iter().map(|packed| {
        [
            serde_json::json!(packed.packing).as_str().unwrap_or_default().to_owned(),
            count(packed.rows),
            count(packed.steps),
            format!("{:.2}%", 100.0 * packed.fill),
            count(packed.cut_documents),
            count(packed.dropped_documents),
            count(packed.lost_tokens),
        ]
    }));
    let title =
        format!("An epoch with --seq-len {seq_len} --global-batch-size {global_batch_size}:");
    std::iter::once(title).chain(align(&rows, 1)).collect()
}

fn phases(Forecast { tokens, phases, sources }: &Forecast) -> Vec<String> {
    let lines = phases.iter().map(|phase| {
        let shares = sources.iter().zip(&phase.shares).filter(|(_, share)| **share > 0.0);
        let shares =
            shares.map(|(it, share)| format!("{} {}", printable(&it.name), percent(*share)));
        format!("  from {}: {}", count(phase.start), Vec::from_iter(shares).join(", "))
    });
    std::iter::once(format!("A run of {} tokens:", count(*tokens))).chain(lines).collect()
}

fn source_uses(forecast: &Forecast) -> Vec<String> {
    let mut rows = vec![["source", "has", "gives", "passes", "runs out at"].map(String::from)];
    rows.extend(forecast.sources.iter().map(|source| {
        [
            printable(&source.name),
            count(source.pass_tokens),
            count(source.tokens),
            source.passes.map_or("-".into(), |passes| format!("{passes:.2}")),
            source.runs_out_at.map_or("-".into(), count),
        ]
    }));
    align(&rows, 1)
}
