//! `batchring preview`

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};

use super::job_arguments::JobArguments;
use super::rows::{self, FIELDS, LEGEND, ShownRow};
use crate::batch::{Form, Header, expand};
use crate::blocks::{Block, Scan};
use crate::catalog::Inputs;
use crate::error::{Result, error, fail};
use crate::format::Lookup;
use crate::job;
use crate::job::{Job, ReaderSettings, Settings};
use crate::ledger::{Ledger, RespellingCounts};
use crate::state::{MAX_STATE_BYTES, Position, State, parse as parse_state};
use crate::storage::Storage;
use crate::stream::{Batches, Continuation, Stream, skip_steps};
use crate::text::without_bom;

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
  batchring preview job.toml --rows 16 --json
  batchring preview job.toml --step 4200 --rank 3 --world-size 8 --micro-batch-size 4

Without --step or --state, --seq-len is 256 unless it is given.")]
pub struct PreviewArguments {
    /// How many rows to show (default: 4)
    #[arg(long, value_name = "N", conflicts_with = "micro_batch_size")]
    rows: Option<u64>,
    /// Print one JSON object instead
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    run: RunArguments,
    #[command(flatten)]
    job: JobArguments,
}

#[derive(clap::Args)]
#[command(next_help_heading = "What a run saw, with the file and line of every segment")]
struct RunArguments {
    /// Show a rank's batches of this step
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// The step's epoch, unless the job repeats (default: 0)
    #[arg(long, value_name = "N", conflicts_with = "state", requires = "step")]
    epoch: Option<u64>,
    /// A saved state as JSON: show its next step, or reach --step from there
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// This and the following are the run's reader settings
    #[arg(long, value_name = "N")]
    micro_batch_size: Option<u64>,
    /// A number, or a schedule such as '[[0, 256], [1000, 512]]'
    #[arg(long, value_name = "N", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    global_batch_size: Option<Value>,
    #[arg(long, value_name = "N")]
    global_batch_tokens: Option<u64>,
    #[arg(long, value_name = "N")]
    rank: Option<u64>,
    #[arg(long, value_name = "N")]
    world_size: Option<u64>,
    #[arg(long, value_name = "BOOL")]
    balance: Option<bool>,
}

/// One rank's part of a step.
struct ShownStep {
    last: Header,
    rows: Vec<ShownRow>,
    read: Ledger,
}

pub fn run(PreviewArguments { rows, json, run, job }: PreviewArguments) -> Result<()> {
    let (mut settings, is_traced) = (job.settings()?, run.step.is_some() || run.state.is_some());
    // A default would show another stream than the run's, and look just as plausible.
    if !is_traced {
        settings.entry("seq_len").or_insert(DEFAULT_SEQ_LEN.into());
    }
    let mut job = Job {
        names_lines: true,
        names_documents: is_traced,
        ..Job::parse(&settings, &job::working_folder())?
    };
    let state = run.state.as_deref().map(|file| parse_state(&read_state(file)?)).transpose()?;
    job.stream_version = Some(match &state {
        Some(state) => state.fingerprint.version_under(&job),
        None => job.version().check_starts_runs().map(|()| job.version())?,
    });
    let reader = run.reader(rows.or((!is_traced).then_some(DEFAULT_ROWS)))?;
    let inputs = Inputs::find(&job, &Storage::default())?;
    let history = state.as_ref().map(|state| state.history_under(&job)).unwrap_or_default();
    let stream = Stream::open(job, &inputs, history)?;
    let resume =
        |state: State| state.check_deal(&reader).and_then(|()| stream.resume(&state, &|| true));
    let resumed = state.map(resume).transpose()?;
    if let Some(repeats) = resumed.as_ref().and_then(|it| it.repeats) {
        eprintln!("batchring: warning: {repeats}");
    }
    let (start, step) = run.start(&stream, &reader, resumed.as_ref())?;
    let ShownStep { last, rows, read } = show(&stream, reader, start, step, is_traced)?;
    let spellings: Vec<_> =
        if is_traced { Vec::new() } else { respellings(&stream)?.met().collect() };

    if json {
        let (epoch, step) = (last.epoch, last.step);
        let mut output = json!({"version": JSON_VERSION, "epoch": epoch, "step": step, "rows": rows, "read": read});
        if !spellings.is_empty() {
            output["spellings"] = json!(spellings);
        }
        return super::output::print(&format!("{output}\n"));
    }
    let rows = rows::render(&rows, true);
    if is_traced {
        return super::output::print(&format!(
            "epoch {}, step {}\n\n{rows}{LEGEND}\n",
            last.epoch, last.step
        ));
    }
    let counts = json!(read);
    let counts = counts.as_object().into_iter().flatten().filter(|(_, count)| **count != 0);
    let counts: Vec<_> = counts.map(|(name, count)| format!("{name} {count}")).collect();
    let warnings =
        stream.corpus.warnings().into_iter().map(|it| format!("warning: {}", it.message));
    let notes: String =
        rows::spellings(&spellings).into_iter().chain(warnings).map(|it| it + "\n").collect();
    super::output::print(&format!(
        "{rows}{LEGEND}\nRead for these rows: {}.\n{notes}",
        counts.join(", ")
    ))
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

impl RunArguments {
    fn reader(&self, rows: Option<u64>) -> Result<ReaderSettings> {
        let settings: [(&str, Value); 6] = [
            ("micro_batch_size", self.micro_batch_size.or(rows).into()),
            ("global_batch_size", self.global_batch_size.clone().into()),
            ("global_batch_tokens", self.global_batch_tokens.into()),
            ("rank", self.rank.into()),
            ("world_size", self.world_size.into()),
            ("balance", self.balance.into()),
        ];
        ReaderSettings::parse(&Settings::from_iter(
            settings.map(|(name, value)| (name.into(), value)),
        ))
    }

    /// The step to show, and its position.
    fn start(
        &self,
        stream: &Arc<Stream>,
        reader: &ReaderSettings,
        resumed: Option<&Continuation>,
    ) -> Result<(Position, u64)> {
        let sources = stream.corpus.sources.len();
        if self.epoch.is_some() && stream.corpus.job.repeat {
            fail!(Settings, "under repeat, steps count on across epochs: leave --epoch out");
        }
        let start = match resumed {
            Some(resumed) => resumed.position.clone(),
            None => Position::of_epoch(self.epoch.unwrap_or(0), sources),
        };
        let step = self.step.unwrap_or(start.step);
        let Some(ahead) = step.checked_sub(start.step) else {
            fail!(
                Settings,
                "the state is at step {}, past step {step}: give an earlier one",
                start.step
            );
        };
        let epoch = start.window.epoch;
        let is_near = start.is_plausible(sources, u32::MAX) && step < Position::MAX_COUNT;
        let found = is_near.then(|| skip_steps(stream, reader, start, ahead, &|| true));
        match found.transpose()? {
            Some((start, _)) if start.is_plausible(sources, 1) => Ok((start, step)),
            _ => fail!(Settings, "no run reaches step {step} of epoch {epoch}"),
        }
    }
}

fn read_state(file: &Path) -> Result<String> {
    let failed = |cause: &dyn std::fmt::Display| {
        error!(State, "{}: {cause}; save json.dumps(loader.state_dict()) there", file.display())
    };
    if file.metadata().is_ok_and(|file| file.len() > MAX_STATE_BYTES as u64) {
        return Err(failed(&"it is too large to be a loader's state"));
    }
    let text = std::fs::read_to_string(file).map_err(|cause| failed(&cause))?;
    Ok(without_bom(&text).to_owned())
}

fn show(
    stream: &Arc<Stream>,
    reader: ReaderSettings,
    start: Position,
    step: u64,
    is_traced: bool,
) -> Result<ShownStep> {
    let (batch_tokens, epoch) = (
        u64::from(reader.micro_batch_size) * u64::from(stream.corpus.job.seq_len),
        start.window.epoch,
    );
    let is_too_large = |batches: u32| batch_tokens * u64::from(batches) > MAX_TOKENS;
    let mut batches = Batches::new(stream.clone(), reader, start, None)?;
    let (form, mut rows, mut read) = (Form::of(&FIELDS), Vec::new(), Ledger::default());
    let mut next_micro_step = 0;
    loop {
        if is_too_large(next_micro_step + 1) {
            fail!(Settings, "a preview shows at most {MAX_TOKENS} tokens: lower --rows");
        }
        let delivery = batches.next(&|| true)?;
        let (last, Some(batch)) = (delivery.header, delivery.batch) else {
            fail!(
                Settings,
                "epoch {epoch} ends before step {step}; steps start from 0 in each --epoch"
            );
        };
        read += delivery.note.map(|note| note.ledger).unwrap_or_default();
        let mut words = vec![0u64; form.bytes(last.shape).div_ceil(8)];
        let payload: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        expand(batch, &form, payload);
        let mut more = rows::rows(payload, last.shape, |ids| stream.corpus.tokenizer.decode(ids));
        if is_traced {
            let describe = |(block, index): (&Block, usize)| {
                let source = &stream.corpus.sources[block.source];
                Ok(match block.stored_in(index) {
                    Some(_) => block.origin(index, source)?.to_string(),
                    None => source.describe(block.locator(index), Lookup::Always),
                })
            };
            let origins = batches.origins().map(describe).collect::<Result<Vec<_>>>()?;
            rows::trace(&mut more, last.micro_step, origins.into_iter());
        }
        rows.extend(more);
        next_micro_step = last.next_micro_step;
        if last.ends_step != 0 {
            return Ok(ShownStep { last, rows, read });
        }
    }
}
