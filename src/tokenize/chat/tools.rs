//! The pieces of a tool's schema, and the search for each in a rendered text.
//!
//! Templates write schemas as JSON, TypeScript or XML, and rename the types. So only the words that
//! the schema's author chose are looked for.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::search::Regions;
use super::sought::Sought;
use crate::record::error::RecordError;
use crate::record::example::{field, items, pairs};
use crate::text::excerpt;

/// The name by which `ignore_fields` allows a template to drop parameters, and no whole tool.
const PARAMETERS: &str = "parameters";
const PARAMETERS_KEYS: [&str; 4] =
    [PARAMETERS, "input_schema", "inputSchema", "parameter_definitions"];
const INNER_KEYS: [&str; 5] = ["items", "prefixItems", "anyOf", "oneOf", "allOf"];

/// Finds the `tools`, which the job may lose by this `name`.
pub fn find_tools(
    sought: Sought,
    name: &str,
    what: &dyn Fn() -> String,
    tools: &Value,
) -> Result<(), RecordError> {
    if sought.ignored.has(name) {
        return Ok(());
    }
    // Most templates keep the order, so a search starts at the tool before.
    let mut from = 0;
    for tool in items(tools) {
        let schema = field(&tool, "function").unwrap_or(tool);
        let search = |regions: Regions, piece: &Value| {
            regions.data(piece, from).or_else(|| regions.data(piece, 0))
        };
        let [called, about] = ["name", "description"].map(|key| field(&schema, key));
        let called = called.or(schema.as_str().map(Value::from)).unwrap_or_default();
        let head = |it: Regions| {
            about
                .iter()
                .try_fold(search(it, &called)?, |at, about| Some(at.min(search(it, about)?)))
        };
        let start = sought.find(name, what, &head)?;
        let mut pieces = Vec::new();
        for given in PARAMETERS_KEYS.iter().filter_map(|key| field(&schema, key)) {
            add_parameters(&given, &mut pieces);
        }
        for (parameter, piece) in pieces {
            let what = || {
                let [parameter, called] = [&parameter, &called].map(|it| excerpt(&it.to_string()));
                format!("the parameter {parameter:?} of the tool {called:?}, or what is said of it")
            };
            sought.find(PARAMETERS, &what, &|it| search(it, &piece))?;
        }
        from = start.unwrap_or(from);
    }
    Ok(())
}

/// Adds each parameter's name, its description and the words that it may be, each after that name.
fn add_parameters(given: &Value, pieces: &mut Vec<(Value, Value)>) {
    let is_schema = |it: &Value| {
        field(it, "properties").is_some()
            || field(it, "type").is_some_and(|it| it.as_str().is_some())
    };
    let parameters: Vec<_> = match given.kind() {
        ValueKind::String => {
            let parsed = serde_json::from_str(given.as_str().unwrap_or_default()).ok();
            return parsed.iter().for_each(|it| add_parameters(it, pieces));
        }
        ValueKind::Seq => items(given).filter_map(|it| Some((field(&it, "name")?, it))).collect(),
        _ if is_schema(given) => return add_inner(given, pieces),
        // Many data sets leave out the schema around the parameters.
        _ => pairs(given).filter(|(_, it)| it.kind() == ValueKind::Map && it.is_true()).collect(),
    };
    parameters.iter().for_each(|(name, schema)| add_parameter(name, schema, pieces));
}

fn add_parameter(name: &Value, schema: &Value, pieces: &mut Vec<(Value, Value)>) {
    let is_string = field(schema, "type").is_some_and(|it| it.as_str() == Some("string"));
    let said = [
        Some(name.clone()),
        field(schema, "description"),
        field(schema, "enum").filter(|_| is_string),
    ];
    pieces.extend(said.into_iter().flatten().map(|piece| (name.clone(), piece)));
    add_inner(schema, pieces);
}

/// Adds the members of the objects that a `schema` describes.
fn add_inner(schema: &Value, pieces: &mut Vec<(Value, Value)>) {
    // A table gives each tool the parameters of all, and those that it lacks are null.
    let members = pairs(&field(schema, "properties").unwrap_or_default());
    members
        .filter(|(_, it)| !it.is_none())
        .for_each(|(name, it)| add_parameter(&name, &it, pieces));
    for inner in INNER_KEYS.iter().filter_map(|key| field(schema, key)) {
        match inner.kind() {
            ValueKind::Seq => items(&inner).for_each(|it| add_inner(&it, pieces)),
            _ => add_inner(&inner, pieces),
        }
    }
    let definitions = ["$defs", "definitions"].into_iter().filter_map(|key| field(schema, key));
    definitions.flat_map(|it| pairs(&it)).for_each(|(_, it)| add_inner(&it, pieces));
}
