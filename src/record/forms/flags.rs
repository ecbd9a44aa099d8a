//! The flags and weights by which a message or a record says what is trained on.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::notes::Notes;
use super::turn::{Turn, TurnRole};
use super::unknown::words_of;
use crate::job::MAX_LOSS_WEIGHT;
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::{LABEL_KEY, field, items, pairs};
use crate::text::excerpt;

/// The flags of a turn's loss, each with the value that leaves the turn out.
#[rustfmt::skip]
pub const LOSS_FLAGS: [(&str, bool); 10] = [
    ("weight", false), ("loss", false), ("train", false), ("training", false), ("trainable", false),
    ("loss_weight", false), ("loss_scale", false), ("loss_mask", false), ("step_loss_mask", false),
    ("masked", true),
];
/// Those of them that may be any weight.
const WEIGHT_KEYS: [&str; 3] = ["weight", "loss_weight", "loss_scale"];
const PARTIAL_LOSS_KEYS: [&str; 4] =
    ["train_detail", "train_details", "training_detail", "training_details"];

/// With one of these words, the name of any other flag is about the loss.
const LOSS_WORDS: [&str; 6] = ["loss", "train", "trainable", "training", "supervise", "supervised"];
/// With one of these, it is a true flag that would leave a turn out.
const NEGATIONS: [&str; 5] = ["no", "not", "ignore", "skip", "exclude"];

/// Sets whether an answer's turn gets the loss, and with what weight.
pub fn apply(turn: &mut Turn, message: &Value, notes: &mut Notes) -> Result<(), RecordError> {
    let weight = weight_of(message, notes)?;
    (turn.is_answer, turn.weight) = (weight.is_some(), weight.unwrap_or(1.0));
    Ok(())
}

fn weight_of(message: &Value, notes: &mut Notes) -> Result<Option<f32>, RecordError> {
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
        return Ok(None);
    }
    for (key, flag) in pairs(message).filter(|(_, it)| is_flag(it)) {
        let name = key.as_str().unwrap_or_default();
        if LOSS_FLAGS.iter().all(|it| it.0 != name) && may_leave_out(name, &flag) {
            let cause = format_args!(
                "has {name:?} set to {flag}, and would be trained on: give a turn without loss a \"weight\" of 0"
            );
            notes.allow_loss(name, cause)?;
        }
    }
    let mut weight = None;
    for (key, _, flag) in flags().filter(|(.., flag)| truth(flag).is_none() && flag.is_true()) {
        let number = flag.to_string().trim().parse::<f32>().ok();
        let number = number.filter(|&it| it > 0.0 && f64::from(it) <= MAX_LOSS_WEIGHT);
        let is_read = WEIGHT_KEYS.contains(&key) && !notes.ignored.has(key);
        match number.filter(|&it| is_read && weight.is_none_or(|known| known == it)) {
            Some(number) => weight = Some(number),
            None => refuse_weight(key, &flag, "leave such records out with where", notes)?,
        }
    }
    Ok(weight.or(Some(1.0)))
}

fn is_flag(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Bool | ValueKind::Number)
}

/// Whether a flag that is not read may be meant to leave its turn out.
fn may_leave_out(name: &str, flag: &Value) -> bool {
    let words = words_of(name);
    let has = |list: &[&str]| words.iter().any(|word| list.contains(&&**word));
    match truth(flag) {
        None => false,
        // A number may count something, as `training_step` does.
        Some(_)
            if flag.is_number()
                && words.last().is_none_or(|it| it != "on" && !may_list_flags(it)) =>
        {
            false
        }
        // Tools differ in which value of a mask keeps the loss.
        Some(_) if words.first().is_some_and(|it| it == "mask") => true,
        Some(is_on) if has(&NEGATIONS) => is_on && (has(&LOSS_WORDS) || words.len() == 1),
        Some(is_on) => !is_on && (has(&LOSS_WORDS) || name == LABEL_KEY),
    }
}

/// Whether a record's field of this name may list a flag or a weight for each turn.
pub fn may_list_flags(name: &str) -> bool {
    let is_it = |word: &String| LOSS_WORDS.contains(&&**word) || word == "mask" || word == "weight";
    words_of(name).iter().any(is_it)
}

/// Refuses a list beside the `turns` that has a flag for each of them, or for each answer.
pub fn refuse_lists_of_flags(
    record: &Value,
    turns: &[Turn],
    notes: &Notes,
) -> Result<(), RecordError> {
    let is_answer = |turn: &Turn| turn.role == TurnRole::Assistant;
    for (key, value) in pairs(record) {
        let name = key.as_str().unwrap_or_default();
        let is_list =
            value.kind() == ValueKind::Seq || value.as_str().is_some_and(|it| it.starts_with('['));
        if !is_list || !may_list_flags(name) {
            continue;
        }
        let flags = Vec::from_iter(items(&Notes::default().decoded(&value)));
        let of_answers = match flags.len() {
            len if len == turns.len() => {
                flags.iter().zip(turns).filter(|it| is_answer(it.1)).map(|it| it.0).collect()
            }
            len if len == turns.iter().filter(|it| is_answer(it)).count() => Vec::from_iter(&flags),
            _ => continue,
        };
        if of_answers.iter().any(|it| is_flag(it) && truth(it) != Some(true)) {
            let cause = format_args!(
                "its {name:?} is not read, and every answer would be trained on: give a turn without \
                 loss a \"weight\" of 0"
            );
            notes.allow_loss(name, cause)?;
        }
    }
    Ok(())
}

pub fn refuse_weight(
    key: &str,
    weight: &Value,
    cure: &str,
    notes: &Notes,
) -> Result<(), RecordError> {
    let weight = excerpt(&weight.to_string());
    let cause = format_args!("has a {key:?} of {weight}, and would be trained on in full: {cure}");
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
