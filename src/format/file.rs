//! A listed file, with what its entry of `data` says about reading it.

use std::ops::Deref;
use std::sync::Arc;

use crate::job::{ExampleKeys, Format};
use crate::record::parser::{Rules, Syntax};
use crate::storage::Object;

#[derive(PartialEq)]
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
    pub fn with_companions(&self) -> impl Iterator<Item = &Object> {
        [Some(&*self.object), self.index.as_deref(), self.untrained.as_deref()]
            .into_iter()
            .flatten()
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
