//! Finds out what a file is, by asking each family of formats.

use std::sync::Arc;

use super::family::{Family, Guess, Probe};
use super::file::{DataFile, Reading};
use super::layout::Layout;
use super::refusal::OpenError;
use super::{arrow, flat, megatron, parquet, signatures, text};

/// The families are asked in this order. Text takes whatever is left, or says why it cannot.
pub const FAMILIES: [Family; 6] = [
    flat::FAMILY,
    megatron::FAMILY,
    arrow::FAMILY,
    signatures::FAMILY,
    parquet::FAMILY,
    text::FAMILY,
];

pub fn guess(file: &DataFile) -> Guess {
    let guess = FAMILIES.iter().find_map(|family| (family.guess)(file));
    // Opening an empty file reads nothing, so it needs no guess.
    guess.filter(|_| file.size() > 0).unwrap_or(Guess::Unknown)
}

/// Finds out what a file is, from its first bytes and, where they leave a choice, from its name.
pub fn open(file: &Arc<DataFile>, reading: &Reading) -> Result<Layout, OpenError> {
    let mut probe = Probe { file, reading, head: None };
    let mut answers = FAMILIES.iter().filter_map(|family| (family.open)(&mut probe).transpose());
    let layout = answers.next().expect("the last family passes nothing on")?;
    if layout.tokens().is_some() && file.recipe.settings.is_set() {
        let cure = "where, template, holdout, id_key and train_on apply when data is prepared. Give \
                    them to `batchring prepare`, or to the other entries of data alone";
        return Err(("already tokenized", cure).into());
    }
    if layout.tokens().is_some() && probe.rules().steps.labelling.keep.is_some() {
        let cure = "it has no fields, so give it a number for keep, or read the raw files";
        return Err(("already tokenized", cure).into());
    }
    if layout.tokens().is_some() && probe.rules().steps.labelling.values.is_some() {
        let cure = "it has no fields for carry or for an expression in loss_weight, so read the raw \
                    files. With cache, they too are tokenized only once";
        return Err(("already tokenized", cure).into());
    }
    if layout.tokens().is_some() && reading.wants_pairs {
        let cure = "it has no sides for objective \"pairs\", so read the raw files. With cache, they \
                    too are tokenized only once";
        return Err(("already tokenized", cure).into());
    }
    Ok(layout)
}
