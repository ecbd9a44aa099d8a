//! Settings and their validation.
//!
//! Python keywords, the C API's JSON, job files and flags all become one [`Settings`] map, which
//! is checked here and nowhere else.

mod cache;
mod carried;
mod data;
mod fim;
mod ignored;
mod known;
mod launcher;
mod limits;
mod names;
mod objective;
mod overrides;
mod paths;
mod placement;
mod ramp;
mod reader;
mod recipe;
mod steering;
pub mod url;
mod values;
mod version;
mod weight;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use carried::{LossPer, LossWeight, MAX_LOSS_WEIGHT};
pub use data::{DataEntry, ExampleKeys, Format, TEXT_KEY};
pub use fim::{FIM_OF_JOB, FimSettings, FimTokens, TokenSetting};
pub use ignored::IgnoredFields;
pub use known::{JOB_SETTINGS, Setting, SettingKind};
pub use launcher::Place;
pub use limits::Limits;
pub use objective::Objective;
pub use overrides::put_over;
pub use placement::{DeviceSetting, ExpandOn, Placement};
pub use ramp::Ramp;
pub use reader::{Backing, ReaderSettings, StepSize, StepSizes, Tail};
pub use recipe::{
    ALL_SPLITS, BY_CONTENT, HoldoutBy, HoldoutSetting, Overflow, RecipeSettings, TRAIN_SPLIT,
    TemplateSetting, TrainOn, VALIDATION_SPLIT, View,
};
pub use steering::{ExcludeList, ExcludeSetting, ROUNDED_ID};
pub use values::Settings;
pub use version::StreamVersion;
pub use weight::Weight;

use crate::batch::JobFields;
use crate::error::{Result, fail};
use crate::frozen::{FIM_SPM_RATE, MASK_RATE, SHUFFLE_FILES, SHUFFLE_ROWS, SHUFFLE_TOKENS};
use known::Scope;
use values::Values;

/// The name of the tokenizer that needs no files.
pub const BUILTIN_TOKENIZER: &str = "builtin";

pub const MAX_SEQ_LEN: u64 = 1 << 24;
pub const MAX_SHUFFLE_FILES: u64 = 4096;
const MAX_TOKEN_ID: u64 = i32::MAX as u64;

/// How documents become rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Packing {
    BestFit,
    Concat,
    Pad,
    Crop,
}

/// A tokenizer that lives in a trainer's memory. It travels in the job, so that no file is left.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InlineTokenizer {
    /// The tokenizer's name in messages.
    pub name: String,
    /// The text of each file that the tokenizer's folder would have.
    pub files: BTreeMap<String, String>,
}

/// What happens to a bad record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnError {
    Fail,
    Skip,
}

/// What ends a document. The same choices say what begins one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Eos {
    Auto,
    None,
    /// The tokenizer's own prefix and suffix, and no EOS besides. No setting parses to it.
    Frame,
    #[serde(untagged)]
    Token(String),
    #[serde(untagged)]
    Id(u32),
}

impl Eos {
    pub fn is_auto(&self) -> bool {
        *self == Self::Auto
    }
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
    #[serde(skip_serializing_if = "Eos::is_auto")]
    pub bos: Eos,
    pub eos: Eos,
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
    /// Checks job settings. Relative paths start at `base`.
    pub fn parse(settings: &Settings, base: &Path) -> Result<Self> {
        let values = Values::new(settings, Scope::Job)?;
        let data = data::parse(&values, base)?;
        names::check(&data)?;
        let (tokenizer, inline_tokenizer) = parse_tokenizer(&values, base)?;
        let Some(seq_len) = values.integer::<u32>("seq_len", 1..=MAX_SEQ_LEN)? else {
            fail!(Settings, "seq_len is missing: give the length of a row in tokens");
        };
        let row = u64::from(seq_len);
        let objective = values.choice("objective")?.unwrap_or_default();
        let mut job = Self {
            data,
            exclude: ExcludeSetting::parse(&values, base)?,
            tokenizer,
            inline_tokenizer,
            bos: parse_token(&values, "bos")?,
            eos: parse_token(&values, "eos")?,
            pad_id: values.integer("pad_id", 0..=MAX_TOKEN_ID)?,
            split_special_tokens: values.flag("split_special_tokens")?,
            chat_template: parse_template(&values, base)?,
            train_on: values.choice("train_on")?.unwrap_or(TrainOn::Assistant),
            objective,
            mask_rate: objective::parse_mask_rate(&values, objective)?,
            fim_spm_rate: fim::parse_chance(&values, "fim_spm_rate")?,
            fim_tokens: fim::parse_tokens(&values)?,
            carry: carried::parse_carry(&values)?,
            loss_per: values.choice("loss_per")?.unwrap_or(LossPer::Token),
            seq_len,
            packing: values.choice("packing")?.unwrap_or(Packing::BestFit),
            overflow: values.choice("overflow")?.unwrap_or(Overflow::Auto),
            overlap: values.integer("overlap", 0..=row - 1)?.unwrap_or(0),
            shuffle: values.flag("shuffle")?.unwrap_or(true),
            seed: values.integer("seed", 0..=u64::MAX)?.unwrap_or(0),
            shuffle_tokens: (values.integer("shuffle_tokens", 1..=1 << 34)?)
                .unwrap_or((SHUFFLE_ROWS * row).max(SHUFFLE_TOKENS)),
            shuffle_files: (values.integer("shuffle_files", 1..=MAX_SHUFFLE_FILES)?)
                .unwrap_or(SHUFFLE_FILES),
            stream_version: (values
                .integer("stream_version", 1..=StreamVersion::NEWEST.number().into())?)
            .and_then(StreamVersion::new),
            repeat: values.flag("repeat")?.unwrap_or(false),
            epoch_tokens: values.integer("epoch_tokens", 1..=1 << 60)?,
            on_error: values.choice("on_error")?.unwrap_or(OnError::Fail),
            workers: values.integer("workers", 1..=1024)?,
            cache: cache::parse_folder(&values, base)?,
            cache_bytes: cache::parse_bytes(&values)?,
            text_only: false,
            opens_every_file: false,
            names_lines: false,
            names_documents: false,
            is_derived: false,
            cuts_examples: false,
        };
        // Under `repeat` an epoch does nothing but start the sources afresh, which limits forbid.
        if job.repeat && job.has_limits() {
            job.epoch_tokens = None;
        }
        job.check_combinations()?;
        Ok(job)
    }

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

    fn has_fim(&self) -> bool {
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
    fn limits_end_it(&self) -> bool {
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

    fn check_pairs(&self) -> Result<()> {
        let any = |has: fn(&DataEntry) -> bool| self.data.iter().any(has);
        if !self.has_pairs() {
            if any(|it| matches!(it.template, Some(recipe::TemplateSetting::Pair { .. }))) {
                fail!(
                    Settings,
                    "a template with \"chosen\" and \"rejected\" needs objective \"pairs\""
                );
            }
            return Ok(());
        }
        let refusals = [
            (
                matches!(self.packing, Packing::Concat | Packing::Crop),
                "keeps each pair in one row: let packing be \"best-fit\" or \"pad\"",
            ),
            (
                self.overlap > 0
                    || (0..self.data.len()).any(|it| self.overflow_of(it) == Overflow::Split),
                "never splits a pair: leave overlap out, and let overflow be \"drop\" or \"truncate\"",
            ),
            (self.has_fim(), "keeps each side as it is: leave fim_rate out"),
            (
                self.train_on != TrainOn::Assistant || any(|it| it.train_on.is_some()),
                "trains on all that follows the prompt: leave train_on out",
            ),
            (
                self.is_weighted(),
                "has one loss for a pair, and none for a token: leave loss_weight and loss_per out. \
                 carry brings a pair's weight to a loop of your own",
            ),
            (
                any(|it| it.text_key.is_some() || it.example_keys.completion_key.is_some()),
                "reads \"chosen\" and \"rejected\": leave text_key and completion_key out. template \
                 names other fields",
            ),
            (
                any(|it| !matches!(it.template, None | Some(recipe::TemplateSetting::Pair { .. }))),
                "needs a template of the form {\"prompt\", \"chosen\", \"rejected\"}",
            ),
            (
                self.tokenizer.is_none(),
                "reads text, and prepared data has no pairs: set tokenizer, and give the raw files",
            ),
            (!self.version().slices_shards(), "is newer than stream_version 1: leave that out"),
        ];
        match refusals.iter().find(|it| it.0) {
            Some((_, cause)) => fail!(Settings, "objective \"pairs\" {cause}"),
            None => Ok(()),
        }
    }

    fn check_combinations(&self) -> Result<()> {
        self.check_pairs()?;
        let all = || self.data.iter().filter_map(|it| it.overflow).chain([self.overflow]);
        let splits = |it| matches!(it, Overflow::Auto | Overflow::Split);
        if self.packing == Packing::Crop && !all().all(splits) {
            fail!(Settings, "packing \"crop\" cuts long documents itself: leave overflow out");
        }
        if self.overlap > 0 && (self.packing == Packing::Crop || !all().any(splits)) {
            fail!(
                Settings,
                "overlap applies to split documents: it needs overflow \"split\" \
                 and a packing other than \"crop\""
            );
        }
        if (self.fim_spm_rate.is_some() || self.fim_tokens.is_some())
            && self.data.iter().all(|entry| entry.fim_rate.is_none())
        {
            fail!(Settings, "fim_spm_rate and fim_tokens need fim_rate: give one, such as 0.5");
        }
        let rivals = [
            ("fim_rate", self.has_fim()),
            ("bos", !self.bos.is_auto()),
            ("eos", !self.eos.is_auto()),
        ];
        if let Some((name, _)) = rivals.iter().find(|it| it.1 && self.masking().is_some()) {
            fail!(
                Settings,
                "objective \"masked\" puts each text, as it is, in the tokenizer's own frame: leave \
                 {name} out"
            );
        }
        if let Some(setting) = self.transforming_setting()
            && (matches!(self.packing, Packing::Concat | Packing::Crop) || self.overlap > 0)
        {
            fail!(
                Settings,
                "{setting} cuts long documents into pieces that must each stay whole: leave \
                 overlap out, and let packing be \"best-fit\" or \"pad\""
            );
        }
        if self.shuffle_files != SHUFFLE_FILES && !self.version().slices_shards() {
            fail!(Settings, "stream_version 1 has no shuffle_files: leave one of them out");
        }
        if self.is_mixture() && !self.repeat && self.epoch_tokens.is_none() && !self.limits_end_it()
        {
            fail!(
                Settings,
                "sources with a weight each cycle on their own, so the mixture has no end: \
                 set repeat to true, or give epoch_tokens, or max_passes for every source"
            );
        }
        Ok(())
    }
}

/// Separates the job's settings from the reader's, and refuses names that are neither.
pub fn split(settings: Settings) -> Result<(Settings, Settings)> {
    let (mut job, mut reader) = (Settings::new(), Settings::new());
    for (name, value) in settings {
        match known::scope_of(&name)? {
            Scope::Job => job.insert(name, value),
            Scope::Reader => reader.insert(name, value),
        };
    }
    Ok((job, reader))
}

/// Checks the names in a job that may be incomplete, and makes its paths start at `base`.
pub fn anchor_paths(settings: &mut Settings, base: &Path) -> Result<()> {
    let tokenizer = Values::new(settings, Scope::Job)?.text("tokenizer")?;
    if let Some(located) = tokenizer.map(|name| locate_tokenizer(name, base)).transpose()? {
        settings["tokenizer"] = located.into();
    }
    if let Some(template) = parse_template(&Values::unchecked(settings), base)? {
        settings["chat_template"] = template.into();
    }
    if let Some(folder) = cache::parse_folder(&Values::unchecked(settings), base)? {
        settings["cache"] = folder.into();
    }
    ExcludeSetting::anchor(settings, base)?;
    settings.get_mut("data").map_or(Ok(()), |data| data::anchor(data, base))
}

/// The folder that a caller's relative paths start at.
pub fn working_folder() -> PathBuf {
    std::env::current_dir().unwrap_or_else(|_| "/".into())
}

/// As in transformers, a name is a path if it exists or is written like one, else a hub name.
fn locate_tokenizer(name: &str, base: &Path) -> Result<String> {
    paths::refuse_url("tokenizer", name)?;
    let written_as_path = name.starts_with(['/', '.', '~']) || name.ends_with(".json");
    if name != BUILTIN_TOKENIZER && (written_as_path || base.join(name).exists()) {
        return paths::absolute(name, base);
    }
    Ok(name.to_owned())
}

fn parse_tokenizer(
    values: &Values,
    base: &Path,
) -> Result<(Option<String>, Option<Arc<InlineTokenizer>>)> {
    if let Some(Ok(inline)) = values.get("tokenizer").map(InlineTokenizer::deserialize) {
        return Ok((Some(inline.name.clone()), Some(Arc::new(inline))));
    }
    Ok((values.text("tokenizer")?.map(|name| locate_tokenizer(name, base)).transpose()?, None))
}

/// Whether a `chat_template` is the template itself, and not its path.
pub fn is_template_text(setting: &str) -> bool {
    setting.contains("{{") || setting.contains("{%")
}

fn parse_template(values: &Values, base: &Path) -> Result<Option<String>> {
    match values.text("chat_template")? {
        Some(path) if !is_template_text(path) => {
            paths::refuse_url("chat_template", path)?;
            paths::absolute(path, base).map(Some)
        }
        text => Ok(text.map(str::to_owned)),
    }
}

fn parse_token(values: &Values, name: &str) -> Result<Eos> {
    if let Some(Value::Number(_)) = values.get(name) {
        return Ok(values.integer(name, 0..=MAX_TOKEN_ID)?.map_or(Eos::Auto, Eos::Id));
    }
    Ok(match values.text(name)? {
        None | Some("auto") => Eos::Auto,
        Some("none") => Eos::None,
        Some(token) => Eos::Token(token.to_owned()),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_survives_the_trip_to_the_daemon() {
        for eos in [json!("auto"), json!("none"), json!("</s>"), json!(7)] {
            let settings = json!({
                "data": [{"path": "a", "weight": 0.1}, {"path": ["b", "/c"], "weight": 2}],
                "tokenizer": "./t", "seq_len": 8, "bos": eos, "eos": eos, "repeat": true, "text_key": "x.y",
            });
            let job = Job::parse(settings.as_object().unwrap(), Path::new("/base")).unwrap();
            assert_eq!(job.data[1].path, ["/base/b", "/c"]);
            assert_eq!(job.tokenizer.as_deref(), Some("/base/t"));
            assert_eq!(Job::parse(&job.to_settings(), Path::new("/other")).unwrap(), job);
        }
    }
}
