//! What the order of stream version 1 needs to know of files, so that its states resume.
//!
//! That order measures a table by the columns which release 0.1 read. Today more columns are read,
//! and they must move no block's end.

use super::columns::holds;
use crate::record::example::KeySet;
use crate::record::forms::ExampleColumns;
use crate::record::ids::OLDEST_BESIDE_KEYS;
use crate::record::rules::Rules;

const EXAMPLE_SIDE_KEYS: [&str; 3] = ["tools", "system", "chat_template_kwargs"];

/// For each column that a record's content is read from, whether version 1 measures it. Text or ids
/// come first in `names`.
pub fn measured_columns(
    names: &[&str],
    examples: Option<&ExampleColumns>,
    rules: Rules,
) -> Vec<bool> {
    let has = |key: &&str| names.iter().any(|name| holds(name, key));
    let sets = KeySet::all(rules.example_keys).filter(|set| set.keys().iter().all(has));
    let keys: Vec<_> = sets.flat_map(|set| set.keys().to_vec()).collect();
    let is_measured = |(at, name): (usize, &&str)| match examples {
        _ if rules.steps.template.is_some() => true,
        Some(examples) if keys.is_empty() => examples.measures(name),
        Some(_) => keys.iter().chain(&EXAMPLE_SIDE_KEYS).any(|key| holds(name, key)),
        None => at == 0 || OLDEST_BESIDE_KEYS.contains(name),
    };
    names.iter().enumerate().map(is_measured).collect()
}
