//! The flags and weights by which a message or a record says what is trained on.

use minijinja::Value;

use super::notes::Notes;
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::field;
use crate::text::excerpt;

/// The flags of a turn's loss, each with the value that leaves the turn out.
#[rustfmt::skip]
pub const LOSS_FLAGS: [(&str, bool); 10] = [
    ("weight", false), ("loss", false), ("train", false), ("training", false), ("trainable", false),
    ("loss_weight", false), ("loss_scale", false), ("loss_mask", false), ("step_loss_mask", false),
    ("masked", true),
];
const PARTIAL_LOSS_KEYS: [&str; 4] =
    ["train_detail", "train_details", "training_detail", "training_details"];

pub fn is_trained(message: &Value, notes: &mut Notes) -> Result<bool, RecordError> {
    let is_given = |key: &&str| field(message, key).is_some_and(|it| it.is_true());
    if let Some(key) = PARTIAL_LOSS_KEYS.into_iter().find(is_given) {
        return Err(bad!(
            "has {key:?}, and a turn is trained on as a whole or not at all: \
             give such records as \"input_ids\" with \"labels\", or leave them out with where"
        ));
    }
    let flags =
        || LOSS_FLAGS.iter().filter_map(|&(key, off)| Some((key, off, field(message, key)?)));
    if flags().any(|(_, off, flag)| truth(&flag) == Some(off)) {
        notes.note(Respelling::LossFlag);
        return Ok(false);
    }
    let mut others = flags().filter(|(.., flag)| truth(flag).is_none() && flag.is_true());
    others.try_for_each(|(key, _, flag)| refuse_weight(key, &flag, notes)).map(|()| true)
}

pub fn refuse_weight(key: &str, weight: &Value, notes: &Notes) -> Result<(), RecordError> {
    let weight = excerpt(&weight.to_string());
    let cause = format_args!(
        "has a {key:?} of {weight}, and would be trained on in full: leave such records out with where"
    );
    notes.allow_loss(key, cause)
}

/// The truth of a flag that is a boolean, a 0 or a 1, or one of those as a string.
pub fn truth(flag: &Value) -> Option<bool> {
    match flag.to_string().trim().to_ascii_lowercase().as_str() {
        "true" | "1" | "1.0" => Some(true),
        "false" | "0" | "0.0" => Some(false),
        _ => None,
    }
}
