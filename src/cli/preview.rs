//! `batchring preview`

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;

use super::decoding::{DecodingArguments, TextDecoder};
use super::job_arguments::JobArguments;
use super::origins::{self, LineCounting, Whereabouts};
use super::output::print;
use super::page;
use super::rows::{self, FIELDS, LEGEND, ShownRow};
use super::run_arguments::{OpenedRun, RunArguments, past_the_epoch};
use crate::batch::{Form, Header, expand};
use crate::blocks::Scan;
use crate::error::{Result, fail};
use crate::job::{self, Job};
use crate::ledger::{Ledger, RespellingCounts};
use crate::stream::{Batches, Stream};

/// Rows of this length are short enough to read. The job's own `--seq-len` shows the very rows that
/// it trains on.
const DEFAULT_SEQ_LEN: u32 = 256;
const DEFAULT_ROWS: u64 = 4;
const MAX_TOKENS: u64 = 1 << 26;
const DOCUMENTS_FOR_SPELLINGS: usize = 1000;
const JSON_VERSION: u32 = 1;

/// Show a job's rows as text and ids, with boundaries, padding and trained tokens marked
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batchring preview 'data/*.jsonl' --tokenizer openai-community/gpt2
  batchring preview job.toml --rows 16 --html rows.html
  batchring preview job.toml --step 4200 --rank 3 --world-size 8 --micro-batch-size 4

Without --step or --state, --seq-len is 256 unless it is given.")]
pub struct PreviewArguments {
    /// How many rows to show (default: 4)
    #[arg(long, value_name = "N", conflicts_with = "micro_batch_size")]
    rows: Option<u64>,
    /// Print one JSON object instead
    #[arg(long)]
    json: bool,
    /// Write a page to this file instead, with the trained tokens in colour
    #[arg(long, value_name = "FILE", value_parser = page::parse_path, conflicts_with = "json")]
    html: Option<PathBuf>,
    #[command(flatten)]
    decoding: DecodingArguments,
    /// Show a rank's batches of this step, with the file and line of every segment
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    #[command(flatten)]
    run: RunArguments,
    #[command(flatten)]
    job: JobArguments,
}

/// One rank's part of a step.
struct ShownStep {
    last: Header,
    rows: Vec<ShownRow>,
    read: Ledger,
}

pub fn run(arguments: PreviewArguments) -> Result<()> {
    let PreviewArguments { rows, json, html, decoding, step, run, job } = arguments;
    let (mut settings, is_traced) = (job.settings()?, step.is_some() || run.state.is_some());
    // A default would show another stream than the run's, and look just as plausible.
    if !is_traced {
        settings.entry("seq_len").or_insert(DEFAULT_SEQ_LEN.into());
    }
    let rows = rows.or((!is_traced).then_some(DEFAULT_ROWS));
    let names_documents = is_traced || html.is_some();
    let job = Job { names_documents, ..Job::parse(&settings, &job::working_folder())? };
    let run = run.open(job, rows, step)?;
    let stream = run.stream.clone();
    let decoding = decoding.open(&stream.corpus)?;
    let counting = if is_traced { LineCounting::All } else { LineCounting::Quick };
    let ShownStep { last, rows, read } = show(run, &decoding, counting)?;
    let spellings: Vec<_> =
        if is_traced { Vec::new() } else { respellings(&stream)?.met().collect() };

    if json {
        let (epoch, step) = (last.epoch, last.step);
        let mut output = json!({"version": JSON_VERSION, "epoch": epoch, "step": step, "rows": rows, "read": read});
        if !spellings.is_empty() {
            output["spellings"] = json!(spellings);
        }
        return print(&format!("{output}\n"));
    }
    let warnings = stream.corpus.warnings();
    if let Some(path) = html {
        let with_spans = |row: &ShownRow| {
            let segments = row.segments.iter().map(|it| json!([it, it.spans, it.values.text()]));
            json!({"micro_step": row.micro_step, "width": row.input_ids.len(), "padding": row.padding, "segments": Vec::from_iter(segments)})
        };
        let values = json!({
            "command": "preview", "sources": stream.corpus.job.source_names(), "warnings": warnings,
            "step": is_traced.then_some([last.epoch, last.step]), "has_text": decoding.has_text(),
            "rows": Vec::from_iter(rows.iter().map(with_spans)),
        });
        return page::write(&path, include_str!("page/preview.html"), values);
    }
    let rows = rows::render(&rows, true);
    if is_traced {
        return print(&format!("epoch {}, step {}\n\n{rows}{LEGEND}\n", last.epoch, last.step));
    }
    let counts = json!(read);
    let counts = counts.as_object().into_iter().flatten().filter(|(_, count)| **count != 0);
    let counts: Vec<_> = counts.map(|(name, count)| format!("{name} {count}")).collect();
    let warnings = warnings.into_iter().map(|it| format!("warning: {}", it.message));
    let notes: String =
        rows::spellings(&spellings).into_iter().chain(warnings).map(|it| it + "\n").collect();
    print(&format!("{rows}{LEGEND}\nRead for these rows: {}.\n{notes}", counts.join(", ")))
}

/// The spellings that the records in the first blocks of the first source have.
fn respellings(stream: &Arc<Stream>) -> Result<RespellingCounts> {
    let (mut scan, mut counts, mut documents) =
        (Scan::new(&stream.corpus), RespellingCounts::default(), 0);
    while documents < DOCUMENTS_FOR_SPELLINGS
        && let Ok(Some(block)) = scan.next(&|| true)
    {
        counts += block.respellings;
        documents += block.document_count().max(1);
    }
    Ok(counts)
}

/// If the job names its documents, each segment gets its document's id and origin.
fn show(run: OpenedRun, decoding: &TextDecoder, counting: LineCounting) -> Result<ShownStep> {
    let OpenedRun { stream, mut reader, start, step, window } = run;
    reader.form = Form::of(&FIELDS);
    reader.form.fit(&stream.corpus.job.fields())?;
    let form = reader.form.clone();
    let (batch_tokens, epoch) = (
        u64::from(reader.micro_batch_size) * u64::from(stream.corpus.job.seq_len),
        start.window.epoch,
    );
    let is_too_large = |batches: u32| batch_tokens * u64::from(batches) > MAX_TOKENS;
    let mut batches = Batches::new(stream.clone(), reader, start, window)?;
    let (mut rows, mut read) = (Vec::new(), Ledger::default());
    let (mut next_micro_step, mut documents) = (0, Vec::new());
    loop {
        if is_too_large(next_micro_step + 1) {
            fail!(Settings, "a preview shows at most {MAX_TOKENS} tokens: lower --rows");
        }
        let delivery = batches.next(&|| true)?;
        let (last, Some(batch)) = (delivery.header, delivery.batch) else {
            return Err(past_the_epoch(epoch, step));
        };
        read += delivery.note.map(|note| note.ledger).unwrap_or_default();
        let mut words = vec![0u64; form.bytes(last.shape).div_ceil(8)];
        let payload: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        expand(batch, &form, payload);
        let mut more = rows::rows(payload, &form, &last, |ids| decoding.text(ids));
        if stream.corpus.job.names_documents {
            more.iter_mut().for_each(|row| row.micro_step = Some(last.micro_step));
            for (block, index) in batches.origins() {
                documents.push(Whereabouts::of(&stream.corpus, block, index)?);
            }
        }
        rows.extend(more);
        next_micro_step = last.next_micro_step;
        if last.ends_step != 0 {
            origins::count_lines(&stream.corpus, &mut documents, counting)?;
            for (segment, document) in
                rows.iter_mut().flat_map(|row| &mut row.segments).zip(documents)
            {
                segment.id = Some(document.id.to_string());
                segment.origin = Some(document.origin.to_string());
            }
            return Ok(ShownStep { last, rows, read });
        }
    }
}
