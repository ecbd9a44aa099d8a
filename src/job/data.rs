//! The `data` setting: paths, and the keys that each entry may set for itself.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fim::parse_chance;
use super::ignored::{self, IgnoredFields};
use super::paths::absolute;
use super::recipe::{HoldoutBy, HoldoutSetting, Overflow, RecipeSettings, TemplateSetting, View};
use super::steering::{ExcludeSetting, parse_keep};
use super::values::{Values, one_or_many, wrong_value};
use super::{Limits, LossWeight, TrainOn, Weight, url, weight};
use crate::error::{Result, fail};

#[rustfmt::skip]
const ENTRY_KEYS: &[&str] = &[
    "path", "name", "weight", "format", "text_key", "messages_key", "prompt_key", "completion_key",
    "where", "template", "holdout", "holdout_by", "config", "split", "keep_duplicates", "train_on",
    "ignore_fields", "max_passes", "max_tokens",
    "id_key", "exclude", "keep", "split_special_tokens", "overflow", "fim_rate",
    "loss_weight",
];
/// The key under which the Python package describes a `datasets.Dataset`.
const VIEWS_KEY: &str = "views";
/// The default of `text_key`.
pub const TEXT_KEY: &str = "text";
const MAX_SOURCES: usize = 4096;

/// How a file is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    #[default]
    Auto,
    /// Either of these reads JSON Lines, arrays and pretty-printed records, which content tells apart.
    Jsonl,
    Json,
    Parquet,
    /// Plain text, with one document a file, a line or a paragraph.
    Text,
    Lines,
    Paragraphs,
    /// Lines of token ids.
    Ids,
    Megatron,
    Arrow,
    Csv,
    Tsv,
    /// TSV in which a cell that starts with a quote is always quoted, or never.
    TsvQuoted,
    TsvUnquoted,
    /// Flat files of token ids.
    Uint16,
    Uint32,
}

impl Format {
    pub fn is_delimited(self) -> bool {
        matches!(self, Self::Csv | Self::Tsv | Self::TsvQuoted | Self::TsvUnquoted)
    }

    /// The bytes of an id, in a flat token file.
    pub fn token_bytes(self) -> Option<u64> {
        match self {
            Self::Uint16 => Some(2),
            Self::Uint32 => Some(4),
            _ => None,
        }
    }
}

/// One entry of `data`, with the job's keys filled in.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DataEntry {
    /// Absolute files, folders or globs, or URLs, which may hold secrets.
    pub path: Vec<String>,
    /// As it was given; `Job::source_names` fills in the rest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Set on every entry of a job, or on none.
    pub weight: Option<Weight>,
    /// The entries of one source have the same.
    #[serde(flatten)]
    pub limits: Limits,
    pub format: Format,
    /// These two choose among the files of a folder or a glob.
    /// With `holdout`, the split is a side of that instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split: Option<String>,
    /// Whether links to one file, and what looks like its copies, are all read.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_duplicates: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split_special_tokens: Option<bool>,
    /// The default's own name says that the text is meant, whatever stands beside it.
    pub text_key: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ignore_fields: Vec<String>,
    #[serde(flatten)]
    pub example_keys: ExampleKeys,
    #[serde(rename = "where", skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<TemplateSetting>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holdout: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holdout_by: Option<String>,
    /// Set only if it differs from the job's, so that repeating the job's keeps the fingerprint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train_on: Option<TrainOn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id_key: Option<String>,
    /// The entry's own. The job's holds too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclude: Option<ExcludeSetting>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fim_rate: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_weight: Option<LossWeight>,
    /// The entry's own. [`Job::overflow_of`](super::Job::overflow_of) fills in the job's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overflow: Option<Overflow>,
    /// One for each path, or none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub views: Vec<View>,
}

impl DataEntry {
    pub fn text_key(&self) -> &str {
        self.text_key.as_deref().unwrap_or(TEXT_KEY)
    }

    pub fn recipe(&self) -> Result<RecipeSettings> {
        let holdout = self.holdout.map(|share| HoldoutSetting::new(share, self.split.as_deref()));
        let (filter, template) = (self.filter.clone(), self.template.clone());
        Ok(RecipeSettings {
            filter,
            template,
            holdout: holdout.transpose()?,
            holdout_by: HoldoutBy::new(self.holdout.and(self.holdout_by.as_deref())),
            train_on: self.train_on,
            id_key: self.id_key.clone(),
            ignored: IgnoredFields {
                names: self.ignore_fields.as_slice().into(),
                beside_text: self.text_key.is_some(),
                everything: false,
                used: Default::default(),
            },
            ignores_text: self.text_key.is_none()
                && !self.example_keys.is_set()
                && self.ignore_fields.iter().any(|it| it == TEXT_KEY),
        })
    }

    /// What finds its records again, without secrets and defaults. A Dataset's rows would be too many.
    pub fn for_a_state(&self) -> Option<Value> {
        let path = self.path.iter().map(|path| url::without_secrets(path).into_owned()).collect();
        let (name, weight, limits, overflow) = Default::default();
        let mut keys = super::values::to_settings(&Self {
            path,
            name,
            weight,
            limits,
            overflow,
            ..self.clone()
        });
        keys.retain(|key, value| {
            let is_default = value.is_null() || (key == "format" && value == "auto");
            !is_default && !["exclude", "keep", "fim_rate", "loss_weight"].contains(&&**key)
        });
        self.views.is_empty().then_some(keys.into())
    }

    /// Whether it is a copy of a `datasets.Dataset` in a trainer's memory.
    pub fn is_in_memory(&self) -> bool {
        self.views.first().is_some_and(|view| view.name.is_some())
    }

    /// Sets what `values` say of the recipe, and keeps the rest.
    fn with_recipe(self, values: &Values) -> Result<Self> {
        Ok(Self {
            filter: values.text("where")?.map(str::to_owned).or(self.filter),
            template: TemplateSetting::parse(values)?.or(self.template),
            holdout: HoldoutSetting::parse_share(values)?.or(self.holdout),
            id_key: values.text("id_key")?.map(str::to_owned).or(self.id_key),
            holdout_by: values.text("holdout_by")?.map(str::to_owned).or(self.holdout_by),
            ignore_fields: ignored::parse_names(values)?.unwrap_or(self.ignore_fields),
            ..self
        })
    }

    fn check(&self) -> Result<()> {
        if self.template.is_some() && (self.text_key() != TEXT_KEY || self.example_keys.is_set()) {
            fail!(
                Settings,
                "template names its own fields, so it cannot go with text_key, messages_key, \
                 prompt_key or completion_key: give each entry of data its own"
            );
        }
        self.recipe().map(drop)
    }
}

/// The keys of conversations and completions that the user has set.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ExampleKeys {
    pub messages_key: Option<String>,
    pub prompt_key: Option<String>,
    pub completion_key: Option<String>,
}

impl ExampleKeys {
    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }

    pub fn given(&self) -> impl Iterator<Item = &str> {
        [&self.messages_key, &self.prompt_key, &self.completion_key]
            .into_iter()
            .flatten()
            .map(|it| &**it)
    }
}

pub fn parse(job: &Values, base: &Path) -> Result<Vec<DataEntry>> {
    let Some(data) = job.get("data").map(one_or_many).filter(|data| !data.is_empty()) else {
        fail!(
            Settings,
            "data is missing or empty: give a file, a folder, a glob, or a list of them"
        );
    };
    let (text_key, example_keys) = parse_keys(job)?.unwrap_or_default();
    let defaults = DataEntry {
        path: Vec::new(),
        name: None,
        weight: None,
        limits: Limits::default().with(job)?,
        format: job.choice("format")?.unwrap_or(Format::Auto),
        config: job.text("config")?.map(str::to_owned),
        split: job.text("split")?.map(str::to_owned),
        keep_duplicates: job.flag("keep_duplicates")?.unwrap_or(false),
        split_special_tokens: job.flag("split_special_tokens")?,
        text_key,
        example_keys,
        ignore_fields: Vec::new(),
        filter: None,
        template: None,
        holdout: None,
        holdout_by: None,
        id_key: None,
        train_on: None,
        exclude: None,
        keep: parse_keep(job)?,
        fim_rate: parse_chance(job, "fim_rate")?,
        loss_weight: LossWeight::parse(job)?,
        overflow: None,
        views: Vec::new(),
    }
    .with_recipe(job)?;
    let mut entries: Vec<_> =
        data.iter().map(|entry| parse_entry(entry, &defaults, base)).collect::<Result<_>>()?;
    entries.iter().try_for_each(DataEntry::check)?;
    if entries.iter().any(|it| it.holdout_by.is_some())
        && entries.iter().all(|it| it.holdout.is_none())
    {
        fail!(Settings, "holdout_by needs holdout: give the share to hold out, such as 0.01");
    }
    let of_job = job.choice("train_on")?.unwrap_or(TrainOn::Assistant);
    entries.iter_mut().for_each(|entry| entry.train_on = entry.train_on.filter(|&it| it != of_job));

    url::check_distinct(entries.iter().flat_map(|entry| &entry.path))?;

    if entries.iter().any(|entry| entry.weight.is_some()) {
        if let Some(entry) = entries.iter().find(|entry| entry.weight.is_none()) {
            let path = url::without_secrets(&entry.path[0]);
            fail!(Settings, "data: {path} has no weight; give every entry one, or none");
        }
        if entries.len() > MAX_SOURCES {
            fail!(Settings, "data has {} weighted sources; the limit is {MAX_SOURCES}", data.len());
        }
        weight::phases(&Vec::from_iter(entries.iter().flat_map(|entry| &entry.weight)))?;
    } else if entries.iter().any(|entry| entry.limits != entries[0].limits) {
        fail!(
            Settings,
            "data: entries without weights are one source, so max_passes and max_tokens hold for all \
             of them together. Set those for the job, or give every entry a weight"
        );
    }
    Ok(entries)
}

fn parse_entry(entry: &Value, defaults: &DataEntry, base: &Path) -> Result<DataEntry> {
    let Value::Object(keys) = entry else {
        return Ok(DataEntry { path: vec![parse_path(entry, base)?], ..defaults.clone() });
    };
    if let Some(key) =
        keys.keys().find(|key| !ENTRY_KEYS.contains(&key.as_str()) && *key != VIEWS_KEY)
    {
        fail!(Settings, "data: unknown key {key:?}; an entry takes {}", ENTRY_KEYS.join(", "));
    }
    let values = Values::unchecked(keys);
    let Some(paths) = values.get("path").map(one_or_many).filter(|paths| !paths.is_empty()) else {
        fail!(Settings, "data: an entry has no \"path\"");
    };
    let inherited = || (defaults.text_key.clone(), defaults.example_keys.clone());
    let (text_key, example_keys) = parse_keys(&values)?.unwrap_or_else(inherited);
    let views = values.get(VIEWS_KEY).map(|given| {
        let views = Vec::<View>::deserialize(given).ok().filter(|it| it.len() == paths.len());
        views.ok_or_else(|| wrong_value(VIEWS_KEY, "left out", given))
    });
    let entry = DataEntry {
        views: views.transpose()?.unwrap_or_default(),
        path: paths.iter().map(|path| parse_path(path, base)).collect::<Result<_>>()?,
        name: values.text("name")?.map(str::to_owned),
        weight: values.get("weight").map(Weight::parse).transpose()?,
        limits: defaults.limits.with(&values)?,
        format: values.choice("format")?.unwrap_or(defaults.format),
        config: values.text("config")?.map(str::to_owned).or(defaults.config.clone()),
        split: values.text("split")?.map(str::to_owned).or(defaults.split.clone()),
        keep_duplicates: values.flag("keep_duplicates")?.unwrap_or(defaults.keep_duplicates),
        split_special_tokens: values
            .flag("split_special_tokens")?
            .or(defaults.split_special_tokens),
        text_key,
        example_keys,
        train_on: values.choice("train_on")?,
        exclude: ExcludeSetting::parse(&values, base)?,
        keep: parse_keep(&values)?.or(defaults.keep.clone()),
        fim_rate: parse_chance(&values, "fim_rate")?.or(defaults.fim_rate),
        loss_weight: LossWeight::parse(&values)?.or(defaults.loss_weight.clone()),
        overflow: values.choice("overflow")?,
        ..defaults.clone()
    };
    entry.with_recipe(&values)
}

/// The keys, if any is set. They say together what a record is, so an entry's replace all the job's.
fn parse_keys(values: &Values) -> Result<Option<(Option<String>, ExampleKeys)>> {
    let key = |name| values.text(name).map(|key| key.map(str::to_owned));
    let examples = ExampleKeys {
        messages_key: key("messages_key")?,
        prompt_key: key("prompt_key")?,
        completion_key: key("completion_key")?,
    };
    match key("text_key")? {
        Some(text) if text != TEXT_KEY && examples.is_set() => fail!(
            Settings,
            "text_key cannot go with messages_key, prompt_key or completion_key: \
             give each entry of data its own"
        ),
        None if !examples.is_set() => Ok(None),
        text => Ok(Some((text, examples))),
    }
}

/// Makes the paths in a `data` value absolute, and leaves the rest for `parse` to check.
pub fn anchor(data: &mut Value, base: &Path) -> Result<()> {
    match data {
        Value::String(_) => *data = parse_path(data, base)?.into(),
        Value::Array(entries) => entries.iter_mut().try_for_each(|entry| anchor(entry, base))?,
        Value::Object(entry) => {
            ExcludeSetting::anchor(entry, base)?;
            entry.get_mut("path").map_or(Ok(()), |path| anchor(path, base))?;
        }
        _ => {}
    }
    Ok(())
}

fn parse_path(value: &Value, base: &Path) -> Result<String> {
    match value.as_str() {
        Some(path) if path.contains("://") && !base.join(path).exists() => url::parse(path),
        Some(path) if !path.is_empty() => absolute(path, base),
        _ => Err(wrong_value("data", "a path, a folder, a glob, or a list of them", value)),
    }
}
