//! The operations that Python asks for, and the function that each one goes to.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::Deserialize;
use serde_json::json;

use super::chunks;
use super::dataset::{Dataset, DatasetDescription, Items};
use super::gpt1::sampling;
use super::hetu::{self, batches, bucket, planner};
use super::lazy::ItemIndex;
use super::reply::CompatReply;
use crate::error::{Error, Result, error};
use crate::job::{Place, ReaderSettings, Settings};
use crate::sync::Waiter;

/// One call from Python.
pub struct Call<'a> {
    /// JSON: an object whose one key names the operation, and holds its arguments.
    pub operation: &'a [u8],
    /// The operation's arrays.
    pub inputs: &'a [&'a [i64]],
    /// The outcome of the call that opened the dataset, if the operation reads one.
    pub subject: Option<&'a Outcome>,
    /// Another thread sets this flag to end a long call early.
    pub cancelled: &'a AtomicBool,
}

/// A call's reply, and any dataset that the call has opened for later calls.
pub struct Outcome {
    /// What goes back to Python.
    pub reply: CompatReply,
    dataset: Option<Dataset>,
}

impl From<CompatReply> for Outcome {
    fn from(reply: CompatReply) -> Self {
        Self { reply, dataset: None }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Operation {
    Pack(bucket::BucketPacking),
    PlanPacking(planner::Planner),
    UnpaddedLengths { pad: i64 },
    TokenBatches(batches::TokenBudget),
    Chunk(chunks::Chunking),
    ReadRows(hetu::dataset::HetuJson),
    Place { given: Settings, known: Option<Place> },
    Index(DatasetDescription),
    Open(DatasetDescription),
    // These read an open dataset, whose index is their first three arrays.
    Windows(sampling::Pass),
    Subset(sampling::Subset),
    Chunks {},
    Decode { ids: Vec<u32> },
}

/// Answers one call.
pub fn answer(call: Call) -> Result<Outcome> {
    let operation = serde_json::from_slice(call.operation)
        .map_err(|cause| error!(Settings, "an argument cannot be used: {cause}"))?;
    let waiter: &dyn Waiter = &|| !call.cancelled.load(Relaxed);
    let reply = match (operation, call.inputs) {
        (Operation::Pack(packing), &[lengths, marked_rows, marked_columns]) => {
            packing.pack(&checked_lengths(lengths)?, marked_rows, marked_columns)
        }
        (Operation::PlanPacking(planner), &[lengths]) => planner.plan(&checked_lengths(lengths)?),
        (Operation::UnpaddedLengths { pad }, &[tokens, widths]) => Ok(CompatReply::default()
            .with(batches::unpadded_lengths(tokens, &checked_lengths(widths)?, pad))),
        (Operation::TokenBatches(budget), &[lengths]) => {
            Ok(budget.batches(&checked_lengths(lengths)?))
        }
        (Operation::Chunk(chunking), &[lengths]) => {
            Ok(chunking.bounds(checked_lengths(lengths)?[0]))
        }
        (Operation::ReadRows(dataset), []) => dataset.read(waiter),
        (Operation::Place { given, known }, []) => place(given, known),
        (Operation::Index(description), []) => {
            let dataset = Dataset::open(description)?;
            return Ok(Outcome { reply: dataset.index(waiter)?, dataset: Some(dataset) });
        }
        (Operation::Open(description), []) => {
            let dataset = Dataset::open(description)?;
            let reply = CompatReply::of(json!({"stamp": dataset.stamp()}));
            return Ok(Outcome { reply, dataset: Some(dataset) });
        }
        (operation, &[files, offsets, first_items, ref inputs @ ..]) => {
            let dataset = call.subject.and_then(|it| it.dataset.as_ref()).ok_or_else(mismatch)?;
            answer_about(
                dataset,
                ItemIndex { files, offsets, first_items },
                operation,
                inputs,
                waiter,
            )
        }
        _ => Err(mismatch()),
    };
    reply.map(Outcome::from)
}

fn answer_about(
    Dataset { files, items }: &Dataset,
    index: ItemIndex,
    operation: Operation,
    inputs: &[&[i64]],
    waiter: &dyn Waiter,
) -> Result<CompatReply> {
    match (operation, items, inputs) {
        (Operation::Windows(pass), Items::Windows(windows), &[members, positions]) => {
            windows.read(files, index, &pass, members, positions)
        }
        (Operation::Subset(subset), Items::Windows(windows), &[members]) => {
            windows.subset(files, index, &subset, members, waiter)
        }
        (Operation::Chunks {}, Items::Chunks(chunks), &[wanted]) => {
            chunks.read(files, index, wanted)
        }
        (Operation::Decode { ids }, Items::Chunks(chunks), []) => {
            Ok(CompatReply::of(chunks.decode(&ids).into()))
        }
        _ => Err(mismatch()),
    }
}

/// A rank and a world size, found as a loader finds them.
fn place(mut given: Settings, known: Option<Place>) -> Result<CompatReply> {
    given.insert("micro_batch_size".into(), 1.into());
    let reader = ReaderSettings::parse_in_trainer(given, known)?;
    Ok(CompatReply::of(json!([reader.rank, reader.world_size])))
}

fn mismatch() -> Error {
    error!(System, "the package and its library do not match: reinstall batchring")
}

/// Lengths in tokens. They must fit `cu_seqlens`, which is 32 bits wide and signed.
fn checked_lengths(lengths: &[i64]) -> Result<Vec<u32>> {
    let checked = |&len: &i64| {
        let count = i32::try_from(len).ok().and_then(|len| u32::try_from(len).ok());
        count.ok_or_else(|| error!(Settings, "a length must be from 0 to {}, not {len}", i32::MAX))
    };
    lengths.iter().map(checked).collect()
}
