//! A job whose settings have been checked, and what follows from them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    DataEntry, ExcludeList, ExcludeSetting, FimSettings, FimTokens, InlineTokenizer, Limits,
    LossPer, Objective, Overflow, Settings, StreamVersion, TokenChoice, TrainOn, Weight, names,
    url, values, weight,
};
use crate::batch::JobFields;
use crate::frozen::{FIM_SPM_RATE, MASK_RATE};

pub const MAX_SEQ_LEN: u64 = 1 << 24;
pub const MAX_SHUFFLE_FILES: u64 = 4096;

/// How documents become rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Packing {
    BestFit,
    Concat,
    Pad,
    Crop,
}

/// What happens to a bad record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnError {
    Fail,
    Skip,
}

/// The settings that define a stream. Paths are absolute; it serializes back into [`Settings`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Job {
    pub data: Vec<DataEntry>,
    /// It is not copied to each entry, as it may be long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclude: Option<ExcludeSetting>,
    /// The tokenizer's hub name or path. A job of token ids needs none.
    pub tokenizer: Option<String>,
    /// A tokenizer from the trainer's memory. With one, `tokenizer` is only its name.
    #[serde(skip)]
    pub inline_tokenizer: Option<Arc<InlineTokenizer>>,
    #[serde(skip_serializing_if = "TokenChoice::is_auto")]
    pub bos: TokenChoice,
    pub eos: TokenChoice,
    pub pad_id: Option<u32>,
    /// Each entry of `data` has the value that applies to it.
    pub split_special_tokens: Option<bool>,
    /// Jinja text, or a path.
    pub chat_template: Option<String>,
    pub train_on: TrainOn,
    pub objective: Objective,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_rate: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fim_spm_rate: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fim_tokens: Option<FimTokens>,
    pub carry: Vec<String>,
    pub loss_per: LossPer,
    pub seq_len: u32,
    pub packing: Packing,
    pub overflow: Overflow,
    pub overlap: u32,
    pub shuffle: bool,
    pub seed: u64,
    pub shuffle_tokens: u64,
    pub shuffle_files: u64,
    /// `None` is the newest, or that of a state that is loaded.
    pub stream_version: Option<StreamVersion>,
    pub repeat: bool,
    pub epoch_tokens: Option<u64>,
    pub on_error: OnError,
    pub workers: Option<usize>,
    /// The cache's folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_bytes: Option<u64>,
    /// A record without text is bad, even if it has token ids. No setting gives this.
    #[serde(skip)]
    pub text_only: bool,
    /// Every file is opened at the start, and not just a sample. No setting gives this.
    #[serde(skip)]
    pub opens_every_file: bool,
    /// Archives are decoded from their start, so that any record's line can be named. No setting
    /// gives this.
    #[serde(skip)]
    pub names_lines: bool,
    /// Every document gets its id, even if no setting needs that. No setting gives this.
    #[serde(skip)]
    pub names_documents: bool,
    /// A command has made it from another job's data, and checks `exclude` and `keep` against that
    /// job. No setting gives this.
    #[serde(skip)]
    pub is_derived: bool,
    /// Under `"auto"` a long example is truncated, as in release 0.2. No setting gives this.
    #[serde(skip)]
    pub cuts_examples: bool,
}

impl Job {
    pub fn version(&self) -> StreamVersion {
        self.stream_version.unwrap_or(StreamVersion::NEWEST)
    }

    /// Whether its settings weigh the targets.
    pub fn is_weighted(&self) -> bool {
        self.loss_per != LossPer::Token || self.data.iter().any(|entry| entry.loss_weight.is_some())
    }

    pub fn fields(&self) -> JobFields {
        JobFields {
            carry: self.carry.clone(),
            is_weighted: self.is_weighted(),
            is_masked: self.masking().is_some(),
            has_pairs: self.has_pairs(),
        }
    }

    /// Whether the entries of `data` are separate sources, mixed by weight.
    pub fn is_mixture(&self) -> bool {
        self.data[0].weight.is_some()
    }

    /// The `overflow` of an entry of `data`: its own, or else the job's.
    pub fn overflow_of(&self, entry: usize) -> Overflow {
        self.data.get(entry).and_then(|it| it.overflow).unwrap_or(self.overflow)
    }

    /// `None` unless some of the entry's documents are filled in the middle.
    pub fn fim_of(&self, entry: &DataEntry) -> Option<FimSettings> {
        let rate = entry.fim_rate.filter(|&rate| rate > 0.0)?;
        let spm_rate = self.fim_spm_rate.unwrap_or(FIM_SPM_RATE);
        Some(FimSettings { rate, spm_rate, tokens: self.fim_tokens.clone() })
    }

    /// The setting by which documents are changed in each pass, if any.
    pub fn transforming_setting(&self) -> Option<&'static str> {
        let masks = self.masking().map(|_| "objective \"masked\"");
        masks.or(self.has_fim().then_some("fim_rate"))
    }

    /// Whether each document is a preference pair.
    pub fn has_pairs(&self) -> bool {
        self.objective == Objective::Pairs
    }

    pub(super) fn has_fim(&self) -> bool {
        self.data.iter().any(|entry| entry.fim_rate > Some(0.0))
    }

    /// The share of tokens that are chosen, if the objective is to tell what they were.
    pub fn masking(&self) -> Option<f64> {
        (self.objective == Objective::Masked).then(|| self.mask_rate.unwrap_or(MASK_RATE))
    }

    /// The entries of each source: one each in a mixture, and else all together.
    pub fn source_entries(&self) -> std::slice::Chunks<'_, DataEntry> {
        self.data.chunks(if self.is_mixture() { 1 } else { self.data.len() })
    }

    /// A source of several entries has the name that one of them gives, or else that of its first.
    pub fn source_names(&self) -> Vec<String> {
        let named = self.data.iter().position(|entry| entry.name.is_some()).unwrap_or(0);
        names::of(if self.is_mixture() { &self.data } else { &self.data[named..=named] })
    }

    /// The sources' weights over the stream, each from some number of its tokens on.
    pub fn phase_weights(&self) -> impl Iterator<Item = (u64, Vec<f64>)> {
        let weights = self.source_entries().map(|entries| entries[0].weight.as_ref());
        let weights: Vec<_> = weights.map(|it| it.unwrap_or(&Weight::Constant(1.0))).collect();
        let phases = weight::phases(&weights).expect("the weights were checked");
        phases.into_iter().map(|phase| (phase.start, phase.weights))
    }

    /// Each source's limits.
    pub fn limits(&self) -> impl Iterator<Item = Limits> {
        self.source_entries().map(|entries| entries[0].limits)
    }

    pub fn has_limits(&self) -> bool {
        self.limits().any(|limits| limits.is_set())
    }

    /// Whether a source starts again within an epoch.
    pub fn cycles_sources(&self) -> bool {
        let counts_passes = |it: Limits| it.max_passes.is_some() || (it.is_set() && self.repeat);
        self.is_mixture() || self.epoch_tokens.is_some() || self.limits().any(counts_passes)
    }

    /// Whether a step goes on into the next epoch. Limits count within one, so a run has no other.
    pub fn joins_epochs(&self) -> bool {
        self.repeat && !self.has_limits()
    }

    pub fn is_endless(&self) -> bool {
        self.repeat && !self.limits_end_it()
    }

    /// Whether every source that has a weight in the end has a limit.
    pub(super) fn limits_end_it(&self) -> bool {
        let has_ceased = |weight: &Weight| weight.at(u64::MAX) == 0.0;
        self.data.iter().all(|it| it.limits.is_set() || it.weight.as_ref().is_some_and(has_ceased))
    }

    /// Which entries split special tokens, as a digest, if that is not as the job's own setting says.
    pub fn splitting_entries(&self) -> Option<String> {
        let splits = self.data.iter().map(|entry| entry.split_special_tokens == Some(true));
        (splits.clone().any(|it| it != (self.split_special_tokens == Some(true))))
            .then(|| crate::text::digest(splits.map(|it| [u8::from(it)])))
    }

    /// The paths of the lists that `exclude` names.
    pub fn exclude_files(&self) -> Vec<String> {
        let all = self.exclude.iter().chain(self.data.iter().flat_map(|entry| &entry.exclude));
        let paths = all.flat_map(|it| &it.lists).filter_map(ExcludeList::path);
        std::collections::BTreeSet::from_iter(paths).into_iter().map(str::to_owned).collect()
    }

    /// Whether any of its data is at a URL.
    pub fn is_remote(&self) -> bool {
        self.data.iter().flat_map(|entry| &entry.path).any(|path| url::Location::of(path).is_some())
    }

    /// The job with every default spelled out; parsing it gives the same job anywhere.
    pub fn to_settings(&self) -> Settings {
        let mut settings = values::to_settings(self);
        if let Some(inline) = &self.inline_tokenizer {
            settings["tokenizer"] = values::to_settings(&**inline).into();
        }
        settings
    }
}
