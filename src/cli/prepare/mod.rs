//! `batchring prepare`

mod disk;
mod folder;
mod job_file;
mod lines;
mod misreading;
mod outputs;
mod part;

use std::io::Write;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::sync_channel;

use indicatif::HumanCount;

use super::job_arguments::{JobArguments, job_with_any_rows};
use super::output::print;
use super::progress::Progress;
use crate::blocks::{Corpus, Naming, Scan};
use crate::catalog::{Inputs, Listing};
use crate::error::{Result, error, fail};
use crate::format::megatron::TokenType;
use crate::job::{self, Job, StreamVersion};
use crate::ledger::Counts;
use crate::record::Release;
use crate::storage::Storage;
use crate::text::{digest, printable};
use folder::{Agreement, Folder, Opened};
use outputs::{OutputFolder, Outputs};
use part::{Checkpoint, PartWriter};

const MAX_SHARDS: u32 = 100_000;

/// A checkpoint is saved whenever the output has grown by an eighth, within these limits.
const CHECKPOINT_BYTES: RangeInclusive<u64> = 4 << 20..=256 << 20;

/// Tokenize data once, into Megatron files that then serve as `data` with no tokenizer
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batchring prepare 'data/*.jsonl.zst' --tokenizer openai-community/gpt2 --out prepared
  batchring prepare job.toml --out prepared --shard $SLURM_ARRAY_TASK_ID/64

Of a job file, each source and its hold-out get a folder, and DIR/job.toml reads them as that job.
After an interruption, the same command continues.")]
pub struct Arguments {
    /// The folder to write: new, empty, or one that this command has begun
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Do part I of N, counted from 0; whichever ends last completes the folder
    #[arg(long, value_name = "I/N", default_value = "0/1", value_parser = parse_shard)]
    shard: ShardNumber,
    #[command(flatten)]
    job: JobArguments,
}

/// Part `index` of `count`.
#[derive(Clone, Copy)]
struct ShardNumber {
    index: u32,
    count: u32,
}

fn parse_shard(text: &str) -> Result<ShardNumber> {
    let parse =
        |(i, n): (&str, &str)| Some(ShardNumber { index: i.parse().ok()?, count: n.parse().ok()? });
    let shard = text.split_once('/').and_then(parse);
    shard.filter(|it| it.index < it.count && it.count <= MAX_SHARDS).ok_or_else(|| {
        error!(Settings, "give I/N with I from 0 to N-1 and N at most {MAX_SHARDS}, such as 0/8")
    })
}

pub fn run(Arguments { out, shard, job }: Arguments) -> Result<()> {
    let (has_job_file, settings) = (job.has_file(), job.settings()?);
    let job = Job { shuffle: false, ..job_with_any_rows(settings.clone())? };
    if job.version() != StreamVersion::NEWEST {
        fail!(Settings, "stream_version 1 only resumes saved runs: leave it out");
    }
    // A plain chance carries over to the job that is written.
    let is_lost = |keep: &String| !has_job_file || keep.parse::<f64>().is_err();
    if job.data.iter().flat_map(|entry| &entry.keep).any(is_lost) {
        fail!(
            Settings,
            "keep is drawn anew in each pass, and prepared data has no fields for it: to prepare \
             only some documents, use where. A job that reads the folder takes keep as a number"
        );
    }
    refuse_values(&job, has_job_file)?;
    refuse_output_among_input(&job, &out)?;
    if !has_job_file && job.has_limits() {
        fail!(
            Settings,
            "prepare takes all the data once: give max_passes and max_tokens to the job that reads it"
        );
    }
    let is_given = |name: &&str| !has_job_file && settings.contains_key(*name);
    if let Some(rate) = ["fim_rate", "mask_rate"].into_iter().find(is_given) {
        fail!(
            Settings,
            "{rate} is drawn anew in each pass: give it, with the tokenizer, to the job that reads \
             the folder"
        );
    }
    if !has_job_file {
        return prepare(&OutputFolder { folder: out, job, is_held_out: false }, shard);
    }
    let outputs = Outputs::of(&job, &out)?;
    let text = job_file::text(&settings, &job, &outputs.source_folders)?;
    outputs.begin(job)?;
    outputs.all.iter().try_for_each(|output| prepare(output, shard))?;
    if outputs.are_finished()? {
        let path = job_file::write(&out, &text, shard.index)?;
        outputs.end();
        print(&format!("The job that reads it is {}\n", printable(&path.display().to_string())))?;
    }
    Ok(())
}

/// A number in `loss_weight`, and `loss_per`, carry over to the job that is written.
fn refuse_values(job: &Job, has_job_file: bool) -> Result<()> {
    if job.has_pairs() {
        fail!(
            Settings,
            "prepared data has no sides for objective \"pairs\": train on the raw files. With cache, \
             they too are tokenized only once"
        );
    }
    let mut weights = job.data.iter().flat_map(|entry| &entry.loss_weight);
    if !job.carry.is_empty() || weights.any(|it| it.expression().is_some()) {
        fail!(
            Settings,
            "prepared data has no fields for carry or for an expression in loss_weight: train on the \
             raw files. With cache, they too are tokenized only once"
        );
    }
    if job.is_weighted() && !has_job_file {
        fail!(Settings, "give loss_weight and loss_per to the job that reads the prepared data");
    }
    Ok(())
}

/// Does one shard's part of one folder.
fn prepare(
    OutputFolder { folder: out, job, is_held_out }: &OutputFolder,
    shard: ShardNumber,
) -> Result<()> {
    let ShardNumber { index: shard, count: shards } = shard;
    let job =
        Job { opens_every_file: true, names_lines: true, names_documents: true, ..job.clone() };
    let inputs = Inputs::find(&job, &Storage::default())?;
    let corpus = Corpus::open(job, &inputs)?;
    // The warning about slow resumes would only advise running this command.
    for warning in corpus.warnings().iter().filter(|it| it.kind != "slow-resume") {
        let _ = writeln!(std::io::stderr(), "warning: {}", warning.message);
    }
    let shown = printable(&out.display().to_string());

    let agreement = Agreement::new(input_digest(&corpus), &corpus.job, shards);
    let folder = match Folder::open(out, agreement, shard)? {
        Opened::Finished(manifest) => {
            misreading::refuse(out, &manifest, &corpus.job, &inputs)?;
            let counts = manifest.counts;
            return print(&format!("{shown} is already prepared: {}\n", describe(counts)));
        }
        Opened::Unfinished(folder) => folder,
    };
    let counts = write_shard(&corpus, &folder, shard, shards)?;
    match folder.finish(&corpus, *is_held_out)? {
        Some(counts) => print(&format!("Prepared {shown}: {}\n", describe(counts))),
        None => print(&format!(
            "Shard {shard}/{shards} is done: {}\n{shown} can be read once all shards are.\n",
            describe(counts)
        )),
    }
}

/// The output would be read as input by the next run, and beside it by any job on that folder.
fn refuse_output_among_input(job: &Job, out: &Path) -> Result<()> {
    let out = job::working_folder().join(out);
    let existing = out.ancestors().find_map(|folder| folder.canonicalize().ok());
    for path in job.data.iter().flat_map(|entry| &entry.path) {
        let folder = Path::new(path).canonicalize().ok().filter(|path| path.is_dir());
        if existing.as_ref().zip(folder).is_some_and(|(out, folder)| out.starts_with(folder)) {
            fail!(Settings, "--out is inside the data folder {path}: choose a folder outside it");
        }
        if Listing::would_take(Path::new(path), &out.join("part-00000.bin")) {
            fail!(Settings, "--out is matched by the data {path}: choose a folder that is not");
        }
    }
    Ok(())
}

/// The digest includes the files' times, so that edited input is never taken for finished work.
fn input_digest(corpus: &Corpus) -> String {
    let source = &corpus.sources[0];
    let times = source.listing.files.iter().map(|file| file.version.time());
    let parts = [
        source.digest(Naming::Found, |_, size| Some(size)),
        digest(times),
        corpus.tokenizer.digest().to_owned(),
    ];
    digest(
        parts
            .into_iter()
            .chain(source.steering.exclude_digest())
            .chain(corpus.job.splitting_entries()),
    )
}

fn write_shard(corpus: &Arc<Corpus>, folder: &Folder, shard: u32, shards: u32) -> Result<Counts> {
    let share = corpus.sources[0].share(shard, shards);
    let is_narrow = corpus.tokenizer.id_limit() <= 1 << 16;
    let token_type = if is_narrow { TokenType::U16 } else { TokenType::I32 };
    let files = folder.part_files(shard);
    let _lock = files.lock()?;
    let last = files.checkpoint()?;
    if let Some(Checkpoint { is_done: true, counts, .. }) = last {
        return Ok(counts);
    }
    let mut part =
        PartWriter::open(&files, token_type, last.unwrap_or(Checkpoint::at(share.start)))?;
    let outcome = tokenize_into(&mut part, corpus, folder.reading, share.end, share.bytes);
    // No work was saved, so the folder is freed for a run on corrected data.
    if outcome.is_err() && shards == 1 && files.checkpoint() == Ok(None) {
        folder.discard();
    }
    outcome.and_then(|()| part.finish())
}

fn tokenize_into(
    part: &mut PartWriter,
    corpus: &Arc<Corpus>,
    begun_in: Release,
    end: Option<u64>,
    bytes: u64,
) -> Result<()> {
    let Some(start) = part.written.next_block_number else { return Ok(()) };
    let (mut scan, saver) = (Scan::between(corpus, start, end)?, part.saver()?);
    let mut progress = Progress::new(part.written.source_bytes, bytes);
    std::thread::scope(|scope| {
        // The disk is waited for on another thread, so that the workers do not run dry.
        let (checkpoints, queue) = sync_channel(0);
        let saving = scope.spawn(move || queue.iter().try_for_each(|saved| saver.save(&saved)));
        let mut due = 0;
        while let Some(block) = scan.next(&|| true)? {
            if block.read_otherwise(begun_in).next().is_some() {
                fail!(
                    Data,
                    "the folder was begun by release {}, which misread some of the records: remove it and \
 prepare the data again, or give --out a new folder",
                    begun_in.name()
                );
            }
            part.append(block, &corpus.sources[0])?;
            part.written.next_block_number = scan.next_block_number();
            progress.set(part.written.source_bytes, part.written.counts.tokens);
            let (least, most) = CHECKPOINT_BYTES.into_inner();
            if part.bytes() >= due.max(least) {
                due = part.bytes() + (part.bytes() / 8).clamp(least, most);
                if checkpoints.send(part.flush()?).is_err() {
                    break;
                }
            }
        }
        drop(checkpoints);
        saving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn describe(counts: Counts) -> String {
    let Counts { documents, tokens, .. } = counts;
    let notes = [
        (counts.empty_documents, "empty documents skipped"),
        (counts.bad_records, "bad records skipped"),
        (counts.repaired_records, "records with lone surrogates repaired"),
        (counts.filtered_records, "records filtered out"),
        (counts.held_out_records, "records of the other split"),
        (counts.rejected_records, "bad answers left out"),
        (counts.excluded_documents, "documents excluded"),
    ];
    let notes = notes.iter().filter(|(count, _)| *count > 0);
    let notes: String =
        notes.map(|(count, what)| format!("; {what}: {}", HumanCount(*count))).collect();
    format!("{} documents, {} tokens{notes}", HumanCount(documents), HumanCount(tokens))
}
