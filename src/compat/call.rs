//! The requests that Python makes, and their replies.

use std::sync::atomic::{AtomicBool, Ordering};

use serde::Deserialize;
use serde_json::{Value, json};

use super::chunks;
use super::dataset::{Dataset, Description, Items};
use super::gpt1::sampling;
use super::hetu::{self, batches, bucket, planner};
use super::lazy::Index;
use crate::error::{Error, Result, error, fail};
use crate::job::{Place, ReaderSettings, Settings};

/// One call from Python.
pub struct Call<'a> {
    /// JSON: an object whose one key names the request.
    pub request: &'a [u8],
    /// The arrays that go with it.
    pub inputs: &'a [&'a [i64]],
    /// The reply that opened the dataset which the request is about.
    pub subject: Option<&'a Reply>,
    /// Another thread sets it to end a long call early.
    pub cancelled: &'a AtomicBool,
}

/// What a request gives.
#[derive(Default)]
pub struct Reply {
    value: Value,
    arrays: Vec<Array>,
    dataset: Option<Dataset>,
}

/// An array for NumPy.
#[allow(missing_docs)]
pub enum Array {
    U16(Vec<u16>),
    I32(Vec<i32>),
    I64(Vec<i64>),
    F32(Vec<f32>),
}

/// Whether a long call is still wanted.
#[derive(Clone, Copy)]
pub struct Cancel<'a>(&'a AtomicBool);

impl Cancel<'_> {
    pub fn check(self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) {
            fail!(System, "the call was interrupted");
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Pack(bucket::Packing),
    Plan(planner::Planner),
    UnpaddedLengths { pad: i64 },
    TokenBatches(batches::TokenBudget),
    Chunk(chunks::Chunking),
    ReadRows(hetu::dataset::HetuJson),
    Place { given: Settings, known: Option<Place> },
    Index(Description),
    Open(Description),
    // These are about an open dataset, and their first three arrays are its index.
    Windows(sampling::Pass),
    Subset(sampling::Draw),
    Chunks {},
    Decode { ids: Vec<u32> },
}

/// Answers one call.
pub fn answer(call: Call) -> Result<Reply> {
    let request = serde_json::from_slice(call.request)
        .map_err(|cause| error!(Settings, "an argument cannot be used: {cause}"))?;
    let cancel = Cancel(call.cancelled);
    match (request, call.inputs) {
        (Request::Pack(packing), &[lengths, marked_rows, marked_columns]) => {
            packing.pack(&counts(lengths)?, marked_rows, marked_columns)
        }
        (Request::Plan(planner), &[lengths]) => planner.plan(&counts(lengths)?),
        (Request::UnpaddedLengths { pad }, &[tokens, widths]) => {
            Ok(Reply::default().with(batches::unpadded_lengths(tokens, &counts(widths)?, pad)))
        }
        (Request::TokenBatches(budget), &[lengths]) => Ok(budget.batches(&counts(lengths)?)),
        (Request::Chunk(chunking), &[lengths]) => Ok(chunking.bounds(counts(lengths)?[0])),
        (Request::ReadRows(dataset), []) => dataset.read(cancel),
        (Request::Place { given, known }, []) => place(given, known),
        (Request::Index(description), []) => Dataset::open(description)?.indexed(cancel),
        (Request::Open(description), []) => Ok(Dataset::open(description)?.opened()),
        (request, &[files, offsets, first_items, ref inputs @ ..]) => {
            let dataset = call.subject.and_then(|it| it.dataset.as_ref()).ok_or_else(mismatch)?;
            answer_about(dataset, Index { files, offsets, first_items }, request, inputs, cancel)
        }
        _ => Err(mismatch()),
    }
}

fn answer_about(
    Dataset { files, items }: &Dataset,
    index: Index,
    request: Request,
    inputs: &[&[i64]],
    cancel: Cancel,
) -> Result<Reply> {
    match (request, items, inputs) {
        (Request::Windows(pass), Items::Windows(windows), &[members, positions]) => {
            windows.read(files, index, &pass, members, positions)
        }
        (Request::Subset(draw), Items::Windows(windows), &[members]) => {
            windows.subset(files, index, &draw, members, cancel)
        }
        (Request::Chunks {}, Items::Chunks(chunks), &[wanted]) => chunks.read(files, index, wanted),
        (Request::Decode { ids }, Items::Chunks(chunks), []) => {
            Ok(Reply::of(chunks.decode(&ids).into()))
        }
        _ => Err(mismatch()),
    }
}

/// A rank and a world size, found as a loader finds them.
fn place(mut given: Settings, known: Option<Place>) -> Result<Reply> {
    given.insert("micro_batch_size".into(), 1.into());
    let reader = ReaderSettings::parse_in_trainer(given, known)?;
    Ok(Reply::of(json!([reader.rank, reader.world_size])))
}

fn mismatch() -> Error {
    error!(System, "the package and its library do not match: reinstall batchring")
}

impl Reply {
    /// Its plain values.
    pub fn json(&self) -> String {
        self.value.to_string()
    }

    /// Its arrays, in the order that the request documents.
    pub fn arrays(&self) -> &[Array] {
        &self.arrays
    }

    pub(super) fn of(value: Value) -> Self {
        Self { value, ..Self::default() }
    }

    pub(super) fn with(mut self, array: impl Into<Array>) -> Self {
        self.arrays.push(array.into());
        self
    }

    pub(super) fn holding(self, dataset: Dataset) -> Self {
        Self { dataset: Some(dataset), ..self }
    }
}

impl From<Vec<f32>> for Array {
    fn from(values: Vec<f32>) -> Self {
        Self::F32(values)
    }
}

impl From<Vec<i32>> for Array {
    fn from(values: Vec<i32>) -> Self {
        Self::I32(values)
    }
}

impl From<Vec<i64>> for Array {
    fn from(values: Vec<i64>) -> Self {
        Self::I64(values)
    }
}

/// Lengths in tokens. They must fit `cu_seqlens`, which is 32 bits wide and signed.
fn counts(lengths: &[i64]) -> Result<Vec<u32>> {
    let checked = |&len: &i64| {
        let count = i32::try_from(len).ok().and_then(|len| u32::try_from(len).ok());
        count.ok_or_else(|| error!(Settings, "a length must be from 0 to {}, not {len}", i32::MAX))
    };
    lengths.iter().map(checked).collect()
}

/// Room for an array whose size the caller chose. A failed allocation would end their process.
pub fn room_for<T>(len: u64) -> Result<Vec<T>> {
    let mut values = Vec::new();
    match values.try_reserve_exact(len as usize) {
        Ok(()) => Ok(values),
        Err(_) => Err(error!(System, "there is no memory for an array of {len} values")),
    }
}
