//! Rows for people to read, made from the very fields that a trainer gets.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use super::output::has_colour;
use crate::batch::{Field, Form, Header, IGNORED_LABEL};
use crate::ledger::Respelled;
use crate::text::printable;

/// The fields that [`rows`] takes, in its order.
pub const FIELDS: [Field; 5] =
    [Field::InputIds, Field::Labels, Field::AttentionMask, Field::CuSeqlens, Field::LossMask];

pub const LEGEND: &str = "Attention stays inside a segment. Tokens in ‹ › are not trained on.";

const LINE_CHARS: usize = 88;
const TRAINED: Style = AnsiColor::Green.on_default();
const UNTRAINED: Style = Style::new().dimmed();

#[derive(Serialize)]
pub struct ShownRow {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub micro_step: Option<u32>,
    pub input_ids: Vec<i64>,
    labels: Vec<i64>,
    pub segments: Vec<ShownSegment>,
    pub padding: usize,
}

#[derive(Serialize)]
pub struct ShownSegment {
    start: usize,
    length: usize,
    trained: usize,
    text: String,
    /// Under a masked objective, what each target was.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    hidden: Vec<String>,
    #[serde(flatten)]
    pub values: ShownValues,
    /// Its document's id, and the file and line of its record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    #[serde(skip)]
    pub spans: Vec<ShownSpan>,
}

#[derive(Default, Serialize)]
pub struct ShownValues {
    /// Its side of a pair.
    #[serde(skip_serializing_if = "Option::is_none")]
    side: Option<&'static str>,
    /// The weight of each run of targets that weigh the same.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    weights: Vec<f32>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    carry: BTreeMap<String, f64>,
}

impl ShownValues {
    /// What follows a segment's heading, such as ": weight 0.5, score 2".
    pub fn text(&self) -> String {
        let weights = Vec::from_iter(self.weights.iter().map(f32::to_string)).join(" then ");
        let weights = (!weights.is_empty()).then(|| format!("weight {weights}"));
        let carried = self.carry.iter().map(|(name, it)| format!("{} {it}", printable(name)));
        let parts = self.side.map(String::from).into_iter().chain(weights).chain(carried);
        let text = Vec::from_iter(parts).join(", ");
        if text.is_empty() { text } else { format!(": {text}") }
    }
}

/// Neighbouring tokens of a segment that are all trained on, or of which none is.
#[derive(Serialize)]
pub struct ShownSpan {
    is_trained: bool,
    text: String,
    ids: String,
}

/// The rows of a batch that are not filler. `payload` holds the arrays of a `form` that starts with
/// [`FIELDS`].
pub fn rows(
    payload: &[u8],
    form: &Form,
    header: &Header,
    decode: impl Fn(&[u32]) -> String,
) -> Vec<ShownRow> {
    let bytes: Vec<_> = form.arrays(header.shape).map(|array| &payload[array.span]).collect();
    let width = header.shape.width as usize;
    let values = |number: usize, tokens: Range<usize>| {
        let mut weights = bytemuck::cast_slice::<u8, f32>(bytes[4])[tokens].to_vec();
        weights.retain(|&weight| weight != 0.0 && header.is_weighted != 0);
        weights.dedup();
        let columns = &bytes[bytes.len() - form.of_job.carry.len()..];
        let carried = columns.iter().map(|it| bytemuck::cast_slice::<u8, f64>(it)[number]);
        let carry = form.of_job.carry.iter().cloned().zip(carried).collect();
        let pairs = form.fields.iter().position(|&it| it == Field::Pairs);
        let mut pairs = pairs.iter().flat_map(|&at| bytemuck::cast_slice::<u8, i32>(bytes[at]));
        let side = pairs.position(|&it| it as usize == number);
        ShownValues { side: side.map(|at| ["chosen", "rejected"][at % 2]), weights, carry }
    };
    let [ids, labels, real] = [0, 1, 2].map(|field| bytemuck::cast_slice::<u8, i64>(bytes[field]));
    let decode = |ids: &[i64]| decode(&ids.iter().map(|&id| id as u32).collect::<Vec<_>>());
    let row = |(ids, labels): (&[i64], &[i64])| ShownRow {
        micro_step: None,
        input_ids: ids.to_vec(),
        labels: labels.to_vec(),
        segments: Vec::new(),
        padding: 0,
    };
    let mut rows: Vec<_> = ids.chunks(width).zip(labels.chunks(width)).map(row).collect();
    for (number, ends) in bytemuck::cast_slice::<u8, i32>(bytes[3]).windows(2).enumerate() {
        let (start, end) = (ends[0] as usize, ends[1] as usize);
        let row = &mut rows[start / width];
        match real[start] {
            0 => row.padding = end - start,
            _ => row.segments.push(ShownSegment {
                values: values(number, start..end),
                hidden: Vec::from_iter(
                    labels[start..end]
                        .iter()
                        .filter(|&&label| form.of_job.is_masked && label != IGNORED_LABEL)
                        .map(|&label| decode(&[label])),
                ),
                ..segment(start % width, &ids[start..end], &labels[start..end], decode)
            }),
        }
    }
    rows.retain(|row| !row.segments.is_empty());
    rows
}

fn segment(
    start: usize,
    ids: &[i64],
    labels: &[i64],
    decode: impl Fn(&[i64]) -> String,
) -> ShownSegment {
    let text = decode(ids);
    let (mut spans, mut done, mut text_done) = (Vec::new(), 0, 0);
    for run in labels.chunk_by(|a, b| (*a == IGNORED_LABEL) == (*b == IGNORED_LABEL)) {
        let run_ids = &ids[done..done + run.len()];
        done += run.len();
        // Decoding a run alone could lose a space or halve a character, so the whole text is cut.
        let so_far = decode(&ids[..done]);
        let shared = text.bytes().zip(so_far.bytes()).take_while(|(a, b)| a == b).count();
        let text_end = text.floor_char_boundary(shared).max(text_done);
        spans.push(ShownSpan {
            is_trained: run[0] != IGNORED_LABEL,
            text: text[text_done..text_end].to_owned(),
            ids: Vec::from_iter(run_ids.iter().map(i64::to_string)).join(" "),
        });
        text_done = text_end;
    }
    let trained = labels.iter().filter(|&&label| label != IGNORED_LABEL).count();
    let (hidden, values, id, origin) = Default::default();
    ShownSegment { start, length: ids.len(), trained, text, hidden, values, id, origin, spans }
}

/// The rows as text for a terminal.
pub fn render(rows: &[ShownRow], with_ids: bool) -> String {
    let (mut out, has_colour) = (String::new(), has_colour());
    for (number, row) in rows.iter().enumerate() {
        let (width, trained) = (row.input_ids.len(), row.segments.iter().map(|s| s.trained));
        let (tokens, trained) = (width - row.padding, trained.sum::<usize>());
        let batch = row.micro_step.map_or(String::new(), |batch| format!(", micro-step {batch}"));
        let _ = writeln!(
            out,
            "row {number}{batch}: {tokens} tokens, {trained} trained, {} padding",
            row.padding
        );
        for ShownSegment { start, length, origin, hidden, values, spans, .. } in &row.segments {
            let origin =
                origin.as_ref().map_or(String::new(), |at| format!(" from {}", printable(at)));
            let values = values.text();
            let _ = writeln!(out, "  segment {start}..{}{origin}{values}", start + length);
            wrap(&mut out, "text", marked(spans, "", |it| printable(&it.text)), has_colour);
            let hidden = printable(&hidden.join(" | "));
            wrap(&mut out, "was", hidden.chars().map(|it| (it, TRAINED)).collect(), has_colour);
            if with_ids {
                wrap(&mut out, "ids", marked(spans, " ", |it| it.ids.clone()), has_colour);
            }
        }
        if row.padding > 0 {
            let _ = writeln!(out, "  padding {tokens}..{width}, id {}", row.input_ids[tokens]);
        }
        out.push('\n');
    }
    out
}

/// Lines that say how the records were spelled, unless all were clean.
pub fn spellings(met: &[Respelled]) -> Vec<String> {
    let line = |it: &Respelled| format!("  {:>9}  {}: {}", it.records, it.name, it.meaning);
    let title = (!met.is_empty()).then(|| "Spellings, with the records that have each:".to_owned());
    title.into_iter().chain(met.iter().map(line)).collect()
}

/// The characters of what `show` makes of each span, with the style of each. The marks stay beside
/// the colours, so that a copy of the text says as much.
fn marked(
    spans: &[ShownSpan],
    between: &str,
    show: impl Fn(&ShownSpan) -> String,
) -> Vec<(char, Style)> {
    let mut chars = Vec::new();
    for (at, span) in spans.iter().enumerate() {
        let before = if at == 0 { "" } else { between };
        let (text, style) = match span.is_trained {
            true => (format!("{before}{}", show(span)), TRAINED),
            false => (format!("{before}‹{}›", show(span)), UNTRAINED),
        };
        chars.extend(text.chars().map(|it| (it, style)));
    }
    chars
}

/// Breaks after spaces where it can, and drops nothing.
fn wrap(out: &mut String, mut title: &str, text: Vec<(char, Style)>, has_colour: bool) {
    let mut left = &text[..];
    while !left.is_empty() {
        let end = match left.len() > LINE_CHARS {
            true => left[..LINE_CHARS]
                .iter()
                .rposition(|it| it.0 == ' ')
                .map_or(LINE_CHARS, |at| at + 1),
            false => left.len(),
        };
        let _ = write!(out, "    {title:4} ");
        for alike in left[..end].chunk_by(|a, b| a.1 == b.1) {
            let style = if has_colour { alike[0].1 } else { Style::new() };
            let _ =
                write!(out, "{style}{}{style:#}", String::from_iter(alike.iter().map(|it| it.0)));
        }
        out.push('\n');
        (title, left) = ("", &left[end..]);
    }
}
