//! The items of OpenAI's Responses that are not messages.

use minijinja::Value;

use super::notes::Notes;
use super::turn::Turn;
use super::{call, parts};
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::{field, items};
use crate::text::excerpt;

pub const ITEM_KINDS: [&str; 3] = ["function_call", "function_call_output", "reasoning"];

pub fn is_item(value: &Value) -> bool {
    let is_known = |kind: &str| ITEM_KINDS.contains(&kind);
    field(value, "type").is_some_and(|kind| kind.as_str().is_some_and(is_known))
}

/// The turn of an item of this `kind`, or none if the job may lose it.
pub fn read(item: &Value, kind: &str, notes: &mut Notes) -> Result<Option<Turn>, RecordError> {
    notes.note_new(Respelling::Responses);
    Ok(Some(match kind {
        "function_call" => Turn::calling(vec![call::read(item, notes)?]),
        "function_call_output" => {
            let output = field(item, "output").ok_or("has nothing under \"output\"")?;
            parts::result(call::id_of(item), field(item, "name"), output, false, notes)?
        }
        "reasoning" => {
            // A summary stands in for reasoning that is not given whole.
            let given = ["content", "summary"].iter().filter_map(|key| field(item, key));
            let given = given.into_iter().find(Value::is_true).unwrap_or_default();
            let texts =
                if given.as_str().is_some() { vec![given] } else { items(&given).collect() };
            let texts = texts.iter().map(|text| parts::text_of(text, notes));
            let texts: Option<Vec<_>> = texts.collect();
            Turn::thinking(
                texts.ok_or_else(|| bad!("has reasoning that is not text"))?.join("\n\n"),
            )
        }
        _ => {
            let kind = excerpt(kind);
            let cause = format_args!(
                "has no string under \"role\", and items of type {kind:?} are not read: leave such \
                 records out with where"
            );
            return notes.allow_loss(&kind, cause).map(|()| None);
        }
    }))
}
