//! `batchring inspect`

mod forecast;
mod render;
mod report;
mod warnings;

use std::num::NonZeroU32;
use std::sync::Arc;

use super::job_arguments::JobArguments;
use super::print;
use super::progress::Progress;
use crate::blocks::{BadRecord, Corpus, Scan};
use crate::catalog::Inputs;
use crate::error::Result;
use crate::job::{Job, OnError};
use crate::ledger::{Counts, RespellingCounts};
use crate::stream::Document;
use forecast::Forecast;
use report::Report;

/// Each costs reading its file up to it, to find its line.
const BAD_RECORDS_SHOWN: usize = 5;

/// Count documents, tokens and steps, compare the packings, and find bad records before a run
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batchring inspect data --tokenizer openai-community/gpt2 --seq-len 4096 --global-batch-size 256
  batchring inspect job.toml --sample 0.01 --json
  batchring inspect job.toml --sample 1% --tokens 2e12

--seq-len is 2048 here unless it is given.")]
pub struct Arguments {
    /// Rows a step, over all ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    global_batch_size: u64,
    /// Read about this share of the bytes, such as 0.01 or 1%, and estimate the rest
    #[arg(long, value_name = "SHARE", default_value = "1", value_parser = parse_share)]
    sample: f64,
    /// Also show what a run of this many tokens, such as 2e12, takes from each source
    #[arg(long, value_name = "N", value_parser = parse_tokens)]
    tokens: Option<u64>,
    /// Print one JSON object instead
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: JobArguments,
}

fn parse_share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.parse::<f64>().ok().map(|number| number / whole);
    share.filter(|&share| share > 0.0 && share <= 1.0).ok_or("give a share above 0 and up to 1")
}

fn parse_tokens(text: &str) -> Result<u64, &'static str> {
    let tokens =
        text.parse::<f64>().ok().filter(|it| it.fract() == 0.0 && (1.0..=1e18).contains(it));
    tokens.map(|it| it as u64).ok_or("give a whole number from 1 to 1e18, such as 5000000 or 2e12")
}

/// What one reading of the data, or of a sample, has found.
struct Survey {
    /// Each document's length, in the order of the first epoch.
    lengths: Vec<u32>,
    /// Beside each, if the data has examples.
    first_targets: Vec<Option<NonZeroU32>>,
    counts: Counts,
    respellings: RespellingCounts,
    /// The earliest in the files, of those that came first in their blocks.
    bad: Vec<BadRecord>,
    share_read: f64,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let asked = arguments.job.job_with_any_rows()?;
    let shuffle = asked.shuffle || arguments.sample < 1.0;
    let lenient = Job { on_error: OnError::Skip, shuffle, ..asked.clone() };
    let mut as_one_source = lenient.clone();
    for entry in &mut as_one_source.data {
        (entry.name, entry.weight) = (None, None);
    }
    let corpus = open(as_one_source)?;

    let files = corpus.sources[0].opened_files()?;
    let survey = survey(&corpus, 0, arguments.sample)?;
    let forecast = arguments.tokens.map(|tokens| {
        let pass_tokens = match asked.is_mixture() {
            true => pass_tokens_of_each(lenient, arguments.sample),
            false => Ok(vec![survey.pass_tokens(&asked)]),
        };
        pass_tokens.map(|pass_tokens| Forecast::new(&asked, &pass_tokens, tokens))
    });
    let (forecast, step_rows) = (forecast.transpose()?, arguments.global_batch_size);
    let report = Report::new(&asked, &corpus, files, survey, forecast, step_rows)?;
    match arguments.json {
        true => print(&format!("{}\n", serde_json::to_string(&report).expect("it is plain data"))),
        false => print(&render::render(&report)),
    }
}

fn open(job: Job) -> Result<Arc<Corpus>> {
    let inputs = Inputs::find(&job)?;
    Corpus::open(job, &inputs)
}

/// Each source is sampled by itself, as a sample of all files may miss a small one.
fn pass_tokens_of_each(job: Job, sample: f64) -> Result<Vec<u64>> {
    let corpus = open(job)?;
    let of_source = |source| Ok(survey(&corpus, source, sample)?.pass_tokens(&corpus.job));
    (0..corpus.sources.len()).map(of_source).collect()
}

impl Survey {
    /// The tokens that a job keeps of one pass.
    fn pass_tokens(&self, job: &Job) -> u64 {
        let kept = self.lengths.iter().enumerate().map(|(at, &len)| {
            let first_target = self.first_targets.get(at).copied().flatten();
            u64::from(Document { block: 0, index: 0, start: 0, len, first_target }.kept(job))
        });
        (kept.sum::<u64>() as f64 / self.share_read).round() as u64
    }
}

fn survey(corpus: &Arc<Corpus>, source: usize, sample: f64) -> Result<Survey> {
    let all_bytes = corpus.sources[source].bytes();
    let enough = (all_bytes as f64 * sample).ceil() as u64;
    let (mut scan, mut progress, mut bytes) =
        (Scan::of_source(corpus, source), Progress::new(0, enough), 0);
    let (mut lengths, mut counts, mut bad) = (Vec::new(), Counts::default(), Vec::new());
    let (mut first_targets, mut respellings) = (Vec::new(), RespellingCounts::default());
    while let Some(block) = scan.next(&|| true)? {
        let before = lengths.len();
        lengths.extend((0..block.document_count()).map(|index| block.document_len(index)));
        if corpus.has_examples {
            first_targets
                .extend((0..block.document_count()).map(|index| block.first_target(index)));
        }
        counts += Counts {
            documents: block.document_count() as u64,
            tokens: lengths[before..].iter().map(|&len| u64::from(len)).sum(),
            ..Counts::of_records(&block.ledger)
        };
        respellings += block.respellings;
        bad.extend(block.first_bad.clone());
        bad.sort_by_key(|record| record.locator);
        bad.truncate(BAD_RECORDS_SHOWN);

        bytes += block.source_bytes;
        progress.set(bytes, counts.tokens);
        if (enough..all_bytes).contains(&bytes) && !lengths.is_empty() {
            return Ok(Survey {
                lengths,
                first_targets,
                counts,
                respellings,
                bad,
                share_read: bytes as f64 / all_bytes as f64,
            });
        }
    }
    Ok(Survey { lengths, first_targets, counts, respellings, bad, share_read: 1.0 })
}
