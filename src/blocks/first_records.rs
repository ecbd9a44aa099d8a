//! What a sample of a source's records shows before the first step.

use std::sync::Arc;

use super::source::{Locator, Patience, Source, Warning};
use crate::error::{Result, error};
use crate::format::Lookup;
use crate::job::{Job, Overflow};
use crate::record::recipe::{AbsentField, FieldsSeen};
use crate::record::{Content, LeftOut, Record};
use crate::tokenize::Tokenizer;

/// The sample has this many records over all of a job's sources.
const RECORDS: usize = 1000;
const LEAST_RECORDS_A_SOURCE: usize = 16;

/// Only this many of a source's examples are rendered, as that is the slow part.
const EXAMPLES: u64 = 200;

/// Examples with nothing to train on are many if they are one in this number.
const MANY: u64 = 10;

#[derive(Default)]
struct FirstRecords {
    records: u64,
    filtered: u64,
    bad: u64,
    first_bad: Option<(Locator, String)>,
    examples: u64,
    without_answer: u64,
    answer_cut_off: u64,
    patience: Patience,
    /// The example at which it ran out, as the chat template kept passing its limit.
    too_costly: Option<(Locator, String)>,
    rendered: u64,
}

/// What the first records of one source have shown.
#[derive(Default)]
pub struct Shown {
    pub warnings: Vec<Warning>,
    fields: FieldsSeen,
}

/// Looks at a source, which is one of `sources`. A recipe that fits no record is an error.
pub fn run(job: &Job, source: &Source, sources: usize, tokenizer: &Tokenizer) -> Result<Shown> {
    let has_recipe = (0..source.file_count()).any(|at| source.rules(at).steps.fields().count() > 0);
    let checks_examples = tokenizer.reads_examples();
    if !has_recipe && !checks_examples {
        return Ok(Shown::default());
    }
    let mut first = FirstRecords::default();
    let sampled = (RECORDS / sources).max(LEAST_RECORDS_A_SOURCE);
    let mut seen = source.sample(sampled, |locator, record| match record {
        Ok(record) => first.add(locator, record, source, job, tokenizer),
        Err(cause) => {
            (first.records, first.bad) = (first.records + 1, first.bad + 1);
            first.first_bad.get_or_insert((locator, cause.to_string()));
        }
    })?;
    let at = |(locator, cause): &(Locator, String)| {
        format!("{}: {cause}", source.describe(*locator, Lookup::IfNear))
    };
    let (name, FirstRecords { records, filtered, bad, .. }) = (source.name(), &first);
    let mut warnings = Vec::new();
    if let Some(costly) = first.too_costly.as_ref().filter(|_| first.rendered == 0) {
        return Err(error!(Data, "{}", at(costly)));
    }
    if has_recipe && *records > 0 && filtered + bad == *records {
        let first_bad = first.first_bad.as_ref().map(at);
        if let Some(first_bad) = first_bad.as_ref().filter(|_| bad > filtered) {
            return Err(error!(Data, "{first_bad}"));
        }
        let instance = first_bad.map_or(String::new(), |it| format!(" Some are bad, such as {it}"));
        let message = format!(
            "where passes none of the first {records} records of {name}, so the first batch may \
             be long in coming: check the expression.{instance}"
        );
        warnings.push(Warning::new("strict-filter", message));
    }
    warnings.extend(first.nothing_to_train(name, job));
    if records == bad {
        seen = FieldsSeen::default();
    }
    Ok(Shown { warnings, fields: seen })
}

/// Refuses a field behind a guard that no record seems to have. One recipe may serve sources with
/// different fields, so it is enough that one has it, unless another has a like name.
pub fn refuse_absent_fields(sources: &[Arc<Source>], shown: &mut [Shown]) -> Result<()> {
    let refusal = |shown: &[Shown]| {
        sources.iter().zip(shown).find_map(|(source, own)| {
            let is_allowed = |field: &AbsentField| {
                (0..source.file_count()).any(|at| source.rules(at).ignored.has(&field.path))
                    || (field.near.is_none() && shown.iter().any(|it| it.fields.has(field)))
            };
            let AbsentField { setting, path, near } = own.fields.absent().find(|it| !is_allowed(it))?;
            let near = near.map_or(String::new(), |near| format!(", though they have {near:?}"));
            Some(error!(
                Data,
                "{setting} names {path:?}, which none of the first records of {} has{near}: correct \
                 it, or add {path:?} to ignore_fields if it is only rare",
                source.name()
            ))
        })
    };
    for (at, source) in sources.iter().enumerate() {
        if refusal(shown).is_some() {
            source.look_for_absent_fields(sources.len(), &mut shown[at].fields)?;
        }
    }
    refusal(shown).map_or(Ok(()), Err)
}

impl FirstRecords {
    fn add(
        &mut self,
        locator: Locator,
        record: Record,
        source: &Source,
        job: &Job,
        tokenizer: &Tokenizer,
    ) {
        self.records +=
            u64::from(record.left_out.is_some() || !matches!(record.content, Content::Blank));
        self.filtered += u64::from(record.left_out == Some(LeftOut::Filtered));
        let Content::Example(example) = record.content else { return };
        let mut ids = Vec::new();
        if self.examples == EXAMPLES
            || self.too_costly.is_some()
            || record.left_out == Some(LeftOut::Rejected)
        {
            return;
        }
        self.examples += 1;
        let split_special = source.split_special_tokens(locator);
        let (notes, values) = &mut Default::default();
        let encoded = tokenizer.encode_example(example, split_special, &mut ids, notes, values);
        if self.patience.ends_at(&encoded) {
            self.too_costly = encoded.as_ref().err().map(|cause| (locator, cause.to_string()));
        }
        // A bad record stops the job, or is counted, when the stream reaches it.
        let Ok(untrained) = encoded else { return };
        self.rendered += 1;
        let first_target = untrained.first().map_or(0, |run| run.end);
        let truncates = job.overflow == Overflow::Truncate;
        if first_target as usize == ids.len() {
            self.without_answer += 1;
        } else if truncates && first_target >= job.seq_len {
            self.answer_cut_off += 1;
        }
    }

    fn nothing_to_train(&self, name: &str, job: &Job) -> Option<Warning> {
        let Self { examples, without_answer, answer_cut_off, .. } = *self;
        let cause = match without_answer >= answer_cut_off {
            true => {
                "they have no answer that gets the loss. `batchring preview` shows the rest".into()
            }
            false => format!("their answers start past seq_len {}: raise it", job.seq_len),
        };
        let lost = without_answer + answer_cut_off;
        let message = format!(
            "{lost} of the first {examples} examples of {name} have nothing to train on, as {cause}"
        );
        (lost > 0 && lost * MANY >= examples).then(|| Warning::new("nothing-to-train", message))
    }
}
