//! `batchring trace`

mod printer;

use super::decoding::DecodingArguments;
use super::job_arguments::{JobArguments, job_with_any_rows};
use super::origins::LineCounting;
use super::progress::Progress;
use super::run_arguments::{OpenedRun, RunArguments, past_the_epoch};
use crate::blocks::{Corpus, Scan};
use crate::catalog::Inputs;
use crate::error::{Result, error, fail};
use crate::job::{self, Job, OnError};
use crate::record::DocumentId;
use crate::storage::{Prefetched, Storage};
use crate::stream::{Appearance, trace_steps};
use printer::Printer;

/// List the documents of some steps of a run, or show one document by its id
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batchring trace job.toml --state state.json --steps 4200-4299 --world-size 8 --micro-batch-size 4
  batchring trace job.toml --steps 12 --rank 3 --world-size 8 --micro-batch-size 4 --json
  batchring trace job.toml --id 6768782883808560295

Give the run's own settings. Without --rank, all ranks are listed.")]
pub struct TraceArguments {
    /// A step, or the first and the last (default: the state's next step, or 0)
    #[arg(id = "step", long = "steps", alias = "step", value_name = "N[-N]", value_parser = parse_steps)]
    steps: Option<[u64; 2]>,
    /// Show this document whole. It is looked for in --steps, and without those in all the data
    #[arg(long, value_parser = parse_id)]
    id: Option<DocumentId>,
    /// Give every record's line, however much of the files must be read to count them
    #[arg(long)]
    lines: bool,
    /// Print a JSON object on each line instead
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    decoding: DecodingArguments,
    #[command(flatten)]
    run: RunArguments,
    #[command(flatten)]
    job: JobArguments,
}

fn parse_steps(text: &str) -> Result<[u64; 2]> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok([first, last]),
        _ => fail!(Settings, "give a step, or the first and the last, such as 4200-4299"),
    }
}

fn parse_id(text: &str) -> Result<DocumentId> {
    let wanted = "give an id as trace prints it, or a value of document_ids";
    DocumentId::parse(text.trim()).ok_or_else(|| error!(Settings, "{wanted}"))
}

pub fn run(arguments: TraceArguments) -> Result<()> {
    match (arguments.id, arguments.steps) {
        (Some(id), None) => search_data(id, arguments),
        _ => list_steps(arguments),
    }
}

fn list_steps(
    TraceArguments { steps, id, lines, json, decoding, mut run, job }: TraceArguments,
) -> Result<()> {
    let job = Job::parse(&job.settings()?, &job::working_folder())?;
    let has_rank = run.rank.is_some();
    run.rank.get_or_insert(0);
    let OpenedRun { stream, reader, start, step: first, window } =
        run.open(Job { names_documents: true, ..job }, None, steps.map(|[first, _]| first))?;
    let ranks = if has_rank { reader.rank..reader.rank + 1 } else { 0..reader.world_size };
    let (epoch, last) = (start.window.epoch, steps.map_or(first, |[_, last]| last));
    let counting = if lines || id.is_some() { LineCounting::All } else { LineCounting::Quick };
    let decoder = decoding.open(&stream.corpus)?;
    let mut printer = Printer::new(&stream.corpus, decoder, json, counting, id.is_some());

    let visit = |mut found: Vec<Appearance>| {
        found.retain(|it| id.is_none() || it.block.document_id(it.index) == id);
        let fetched: Prefetched =
            found.iter().map(|it| printer.prefetch(it.block, it.index)).collect();
        fetched.wait(&|| true)?;
        found.into_iter().try_for_each(|it| printer.add(it.block, it.index, Some(it)))
    };
    let end = trace_steps(&stream, &reader, (start, window), last, ranks, visit);
    // The steps before a bad record are worth seeing.
    let printed = printer.finish()?;
    match (end?, id) {
        (end, _) if end <= first => return Err(past_the_epoch(epoch, first)),
        (_, Some(id)) if printed == 0 => fail!(
            Data,
            "no document of these steps has the id {id}: leave --steps out to search all the data"
        ),
        (end, _) if end <= last => eprintln!("batchring: warning: {}", past_the_epoch(epoch, end)),
        _ => {}
    }
    Ok(())
}

fn search_data(
    id: DocumentId,
    TraceArguments { json, decoding, job, .. }: TraceArguments,
) -> Result<()> {
    let job = job_with_any_rows(job.settings()?)?;
    let job = Job {
        shuffle: false,
        on_error: OnError::Skip,
        names_lines: true,
        names_documents: true,
        ..job
    };
    let inputs = Inputs::find(&job, &Storage::default())?;
    let corpus = Corpus::open(job, &inputs)?;
    let mut printer = Printer::new(&corpus, decoding.open(&corpus)?, json, LineCounting::All, true);
    let mut progress = Progress::new(0, corpus.sources.iter().map(|source| source.bytes()).sum());
    let (mut bytes, mut tokens) = (0, 0);
    for source in 0..corpus.sources.len() {
        let mut scan = Scan::of_source(&corpus, source);
        while let Some(block) = scan.next(&|| true)? {
            for index in 0..block.document_count() {
                if block.document_id(index) == Some(id) {
                    drop(progress);
                    printer.add(block, index, None)?;
                    return printer.finish().map(drop);
                }
                tokens += u64::from(block.document_len(index));
            }
            bytes += block.source_bytes;
            progress.set(bytes, tokens);
        }
    }
    fail!(Data, "no document of this job has the id {id}: check the id, and the job's data")
}
