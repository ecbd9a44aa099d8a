//! A listed file, with what its entry of `data` says about reading it.

use std::ffi::OsStr;
use std::ops::Deref;
use std::sync::Arc;

use crate::job::{ExampleKeys, Format};
use crate::record::parser::{Rules, Syntax};
use crate::storage::{Change, Object};

pub struct DataFile {
    pub object: Arc<Object>,
    pub format: Format,
    pub text_key: Arc<str>,
    pub example_keys: Arc<ExampleKeys>,
    /// The `.idx` of a Megatron `.bin`.
    pub index: Option<Arc<Object>>,
    /// Its loss mask, if `prepare` wrote one.
    pub untrained: Option<Arc<Object>>,
}

impl DataFile {
    pub fn with_companions(&self) -> impl Iterator<Item = &Object> + Clone {
        [Some(&*self.object), self.index.as_deref(), self.untrained.as_deref()]
            .into_iter()
            .flatten()
    }

    /// What a listing is sorted by. Two files with one key are the same file, read in the same way.
    pub fn key(&self) -> (&OsStr, &str, Format, &ExampleKeys) {
        (self.path.as_os_str(), &self.text_key, self.format, &self.example_keys)
    }

    /// Whether it is the file `before`, with no change but those that `is_allowed`.
    pub fn is_same_as(&self, before: &Self, is_allowed: fn(Change) -> bool) -> bool {
        let mut parts = self.with_companions().zip(before.with_companions());
        self.key() == before.key()
            && self.with_companions().count() == before.with_companions().count()
            && parts.all(|(now, before)| is_allowed(now.version.change_since(&before.version)))
    }

    /// The rules for its records, if each is a value of a table.
    pub fn rules(&self, prefer_ids: bool) -> Rules<'_> {
        Rules {
            syntax: Syntax::Value,
            text_key: &self.text_key,
            example_keys: &self.example_keys,
            prefer_ids,
            text_only: false,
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
