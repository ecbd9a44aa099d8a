//! A listed file, with what its entry of `data` says about reading it.

use std::ffi::OsStr;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use super::names::has_extension;
use crate::job::{ExampleKeys, Format, IgnoredFields, RecipeSettings, View};
use crate::record::recipe::{Expression, Recipe, ValueRules};
use crate::record::rules::{Rules, Syntax};
use crate::storage::Object;

pub struct DataFile {
    pub object: Arc<Object>,
    /// The index of its entry of `data` among those of its source.
    pub entry: usize,
    pub format: Format,
    pub text_key: Arc<str>,
    pub example_keys: Arc<ExampleKeys>,
    pub recipe: Arc<Recipe>,
    pub split_special_tokens: Option<bool>,
    pub view: Option<Arc<View>>,
    /// The `.idx` of a Megatron `.bin`, or the `.index` of a `.ds`.
    pub index: Option<Arc<Object>>,
    /// The file of its loss mask, if it has one.
    pub untrained: Option<Arc<Object>>,
}

/// What a job decides about reading all of its files.
#[derive(Clone)]
pub struct Reading {
    /// This field and the next are as in [`Rules`].
    pub prefer_ids: bool,
    pub text_only: bool,
    pub wants_pairs: bool,
    /// Whether files are measured for the order of stream version 1. Records are read alike.
    pub in_version_1: bool,
    pub endings: Arc<OnceLock<Endings>>,
    /// For each entry of `data`, its `keep` if that is an expression. It may be empty.
    pub keeps: Vec<Option<Arc<Expression>>>,
    /// The same for its `carry` and `loss_weight`, with what its examples may then lose.
    pub values: Vec<Option<(Arc<ValueRules>, IgnoredFields)>>,
}

/// The job's token that a flat file may be cut at. It is known once the tokenizer has been loaded.
#[derive(Clone, Copy, Default)]
pub struct Endings {
    pub eos: Option<u32>,
    /// Whether the `eos` setting names that token, as opposed to the tokenizer.
    pub is_named: bool,
}

/// Which of a file's records are read, and into what shape.
pub type Selection<'a> = (&'a RecipeSettings, Option<&'a View>);

impl DataFile {
    pub fn with_companions(&self) -> impl Iterator<Item = &Object> + Clone {
        [Some(&*self.object), self.index.as_deref(), self.untrained.as_deref()]
            .into_iter()
            .flatten()
    }

    /// The size of the remote companions that are copied whole when the file is opened. The loss mask
    /// of a `.ds` is read piece by piece, as its tokens are.
    pub fn remote_index_bytes(&self) -> u64 {
        let mask = self.untrained.iter().filter(|_| !has_extension(&self.path, &["ds"]));
        self.index.iter().chain(mask).filter(|it| it.is_remote()).map(|it| it.size()).sum()
    }

    /// What a listing is sorted by. Two files with one key are the same file, read in the same way.
    pub fn key(&self) -> (&OsStr, &str, Format, &ExampleKeys, Selection<'_>) {
        let name = self.lasting_name().unwrap_or(self.path.as_os_str());
        (name, &self.text_key, self.format, &self.example_keys, self.selection())
    }

    pub fn selection(&self) -> Selection<'_> {
        (&self.recipe.settings, self.view.as_deref())
    }

    /// The name that stands for a file in memory, whose path differs from process to process.
    pub fn lasting_name(&self) -> Option<&OsStr> {
        self.view.as_ref()?.name.as_deref().map(OsStr::new)
    }

    /// Whether this is the file `before`, unchanged.
    pub fn is_same_as(&self, before: &Self) -> bool {
        let mut parts = self.with_companions().zip(before.with_companions());
        self.key() == before.key()
            && self.with_companions().count() == before.with_companions().count()
            && parts.all(|(now, before)| now.version.change_since(&before.version).is_none())
    }

    /// The rules for parsing the file's records. Their syntax is a table's until a chunk gives its
    /// own.
    pub fn rules<'a>(&'a self, reading: &'a Reading) -> Rules<'a> {
        let values = reading.values.get(self.entry).and_then(Option::as_ref);
        let mut steps = self.recipe.steps(reading.keeps.get(self.entry).and_then(Option::as_deref));
        steps.labelling.values = values.map(|it| &*it.0);
        Rules {
            syntax: Syntax::Value,
            text_key: &self.text_key,
            example_keys: &self.example_keys,
            ignored: values.map_or(&self.recipe.ignored, |it| &it.1),
            prefer_ids: reading.prefer_ids,
            text_only: reading.text_only,
            wants_pairs: reading.wants_pairs,
            steps,
            was_utf16: false,
        }
    }
}

impl Deref for DataFile {
    type Target = Object;

    fn deref(&self) -> &Object {
        &self.object
    }
}
