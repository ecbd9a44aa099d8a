//! `batchring inspect`

mod findings;
mod forecast;
mod page;
mod ranges;
mod render;
mod report;
mod warnings;

use std::path::PathBuf;
use std::sync::Arc;

use super::job_arguments::{JobArguments, job_with_any_rows};
use super::output::print;
use crate::blocks::Corpus;
use crate::catalog::Inputs;
use crate::error::Result;
use crate::job::{Job, OnError, Ramp};
use crate::storage::Storage;
use forecast::{Forecast, usual_run};
use report::Report;

/// Count documents, tokens and steps, compare the packings, and find bad records before a run
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batchring inspect data --tokenizer openai-community/gpt2 --seq-len 4096 --global-batch-size 256
  batchring inspect job.toml --sample 0.01 --json
  batchring inspect job.toml --sample 1% --tokens 2e12 --html plan.html

--seq-len is 2048 here unless it is given.")]
pub struct InspectArguments {
    /// Rows a step, over all ranks, or a schedule such as '[[0, 256], [1000, 512]]'
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_ramp)]
    global_batch_size: Ramp,
    /// Read about this share of the bytes, such as 0.01 or 1%, and estimate the rest
    #[arg(long, value_name = "SHARE", default_value = "1", value_parser = parse_share)]
    sample: f64,
    /// Also show what a run of this many tokens, such as 2e12, takes from each source
    #[arg(long, value_name = "N", value_parser = parse_tokens)]
    tokens: Option<u64>,
    /// Print one JSON object instead
    #[arg(long)]
    json: bool,
    /// Write a page with plots to this file instead
    #[arg(long, value_name = "FILE", value_parser = super::page::parse_path, conflicts_with = "json")]
    html: Option<PathBuf>,
    #[command(flatten)]
    job: JobArguments,
}

fn parse_ramp(text: &str) -> Result<Ramp> {
    Ramp::parse(&serde_json::from_str(text).unwrap_or_else(|_| text.into()))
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

pub fn run(arguments: InspectArguments) -> Result<()> {
    let asked = job_with_any_rows(arguments.job.settings()?)?;
    let shuffle = asked.shuffle || arguments.sample < 1.0;
    let lenient = Job { on_error: OnError::Skip, shuffle, ..asked.clone() };
    let mut as_one_source = Job { is_derived: asked.is_mixture(), ..lenient.clone() };
    for entry in &mut as_one_source.data {
        (entry.name, entry.weight) = (None, None);
    }
    let corpus = open(as_one_source)?;
    let mixture = asked.is_mixture().then(|| open(lenient)).transpose()?;

    let files = corpus.sources[0].opened_files()?;
    let findings = findings::read(&corpus, 0, arguments.sample)?;
    let forecast =
        (arguments.tokens.is_some() || arguments.html.is_some()).then(|| -> Result<_> {
            let pass_tokens = match &mixture {
                Some(mixture) => pass_tokens_of_each(mixture, arguments.sample)?,
                None => vec![findings.pass_tokens()],
            };
            let tokens = arguments.tokens.unwrap_or_else(|| usual_run(&asked, &pass_tokens));
            Ok(Forecast::new(&asked, &pass_tokens, tokens))
        });
    let (forecast, step_rows) = (forecast.transpose()?, arguments.global_batch_size);
    let mixture = mixture.as_deref();
    let report = Report::new(&asked, &corpus, mixture, files, findings, forecast, step_rows)?;
    if let Some(path) = &arguments.html {
        return page::write(path, &asked, &report);
    }
    match arguments.json {
        true => print(&format!("{}\n", serde_json::to_string(&report).expect("it is plain data"))),
        false => print(&render::render(&report)),
    }
}

fn open(job: Job) -> Result<Arc<Corpus>> {
    let inputs = Inputs::find(&job, &Storage::default())?;
    Corpus::open(job, &inputs)
}

/// Each source is sampled by itself, as a sample of all files may miss a small one.
fn pass_tokens_of_each(corpus: &Arc<Corpus>, sample: f64) -> Result<Vec<u64>> {
    let of_source = |source| Ok(findings::read(corpus, source, sample)?.pass_tokens());
    (0..corpus.sources.len()).map(of_source).collect()
}
