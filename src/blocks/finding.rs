//! What records have given, before the job's `on_error` and `exclude` have their say.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::format::Lookup;
use crate::record::{DocumentId, LeftOut, MaybeValues, RecordError, Revisions};
use crate::tokenize::RecordNotes;

/// A block is made of findings alone, so it is the same whether they are new or come from the cache.
#[derive(Serialize, Deserialize)]
pub enum Finding {
    /// A document whose ids follow those of the one before. Its record goes on to `Sound`.
    Document {
        len: u32,
        untrained: Vec<Range<u32>>,
        /// Its id and its own chance under `keep`, if the source names its documents.
        label: Option<(DocumentId, f64)>,
        values: MaybeValues,
    },
    /// The end of a record that has given any number of documents.
    Sound {
        repaired: bool,
        notes: RecordNotes,
    },
    Blank(RecordNotes),
    LeftOut(LeftOut, Revisions),
    Bad(RecordError, Lookup),
    /// `keep`, `carry` or `loss_weight` fails on a record, which is bad unless it is excluded. The record goes on.
    NoChance(RecordError, Lookup, Option<DocumentId>),
    /// As [`Item::Stored`](super::source::Item::Stored).
    Stored {
        first_token: u64,
        len: u32,
        untrained: Vec<Range<u32>>,
        id: Option<DocumentId>,
        raw_file: Option<u32>,
    },
    /// Nothing more can be read.
    Failed(Error),
}
