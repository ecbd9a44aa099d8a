//! The tokens that config files add to a tokenizer, by the rules of transformers.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::class::Class;
use super::config::{Config, content};
use super::engine::id;
use super::error::LoadError;
use crate::text::excerpt;

pub const FLAGS: [&str; 5] = ["single_word", "lstrip", "rstrip", "normalized", "special"];

/// Brings the `added_tokens` of a `tokenizer.json` up to date, and returns the entries that are new
/// or have other flags. The engine gives the new ones their ids.
pub fn complete(json: &mut Value, class: &Class, config: &Config) -> Result<Vec<Value>, LoadError> {
    let own = json["added_tokens"].as_array().cloned().unwrap_or_default();
    let (mut list, named) = (AddedList::of(own.clone()), config.special_tokens());
    let is_named = |token: &str| named.iter().any(|it| content(it) == Some(token));
    let holders: HashMap<_, _> =
        own.iter().filter_map(|it| Some((id(&it["id"])?, content(it)?))).collect();

    // The file wins over `added_tokens.json`, and `added_tokens_decoder` wins over the file.
    let overrides = config.declares_added_tokens();
    for (id, token) in declared(config, is_named)? {
        let Some(text) = content(&token) else { continue };
        match (list.get(text), holders.get(&id)) {
            (Some(_), _) | (_, Some(_)) if !overrides => {}
            (Some(had), _) if has_same_flags(had, &entry(text, &token, false)) => {}
            // What transformers makes of this depends on the tokenizer's class.
            (None, Some(holder)) => {
                return Err(LoadError::new(format!(
                    "tokenizer_config.json gives {:?} the id that {:?} has in tokenizer.json: make \
                     the two agree, or set tokenizer to the object that AutoTokenizer loads",
                    excerpt(text),
                    excerpt(holder)
                )));
            }
            _ => list.put(text, entry(text, &token, is_named(text))),
        }
    }
    // The class's own tokens take their turn among those that get an id here. Otherwise they would
    // only lengthen the vocabulary.
    let has_new = named.iter().filter_map(|it| content(it)).any(|text| list.get(text).is_none());
    let filled = config.or_tokens(if has_new { class.tokens } else { &[] });
    let named = filled.special_tokens();
    let named = named.iter().filter_map(|&token| Some((content(token)?, token)));
    for (text, token) in Vec::from_iter(named.filter(|(text, _)| list.get(text).is_none())) {
        list.put(text, entry(text, token, true));
    }

    let changed = list.entries.iter().enumerate().filter(|&(at, it)| own.get(at) != Some(it));
    let changed: Vec<_> = changed.map(|(_, entry)| entry.clone()).collect();
    if !changed.is_empty() {
        json["added_tokens"] = list.entries.into();
    }
    Ok(changed)
}

/// The entries of `added_tokens`, which may be tens of thousands, and the place of each by its text.
struct AddedList {
    entries: Vec<Value>,
    places: HashMap<String, usize>,
}

impl AddedList {
    fn of(entries: Vec<Value>) -> Self {
        let places = entries
            .iter()
            .zip(0..)
            .filter_map(|(it, at)| Some((it["content"].as_str()?.into(), at)));
        Self { places: places.collect(), entries }
    }

    fn get(&self, text: &str) -> Option<&Value> {
        self.places.get(text).map(|&at| &self.entries[at])
    }

    /// A token that is there already keeps its place, and only takes the entry's flags.
    fn put(&mut self, text: &str, entry: Value) {
        match self.places.get(text) {
            Some(&at) => FLAGS.iter().for_each(|flag| self.entries[at][flag] = entry[flag].clone()),
            None if text.is_empty() => {}
            None => {
                self.places.insert(text.to_owned(), self.entries.len());
                self.entries.push(entry);
            }
        }
    }
}

fn has_same_flags(one: &Value, other: &Value) -> bool {
    FLAGS.iter().all(|flag| one[flag] == other[flag])
}

/// The tokens of `added_tokens_decoder`, or else of `added_tokens.json`, by the ids that they have there.
fn declared(
    config: &Config,
    is_named: impl Fn(&str) -> bool,
) -> Result<BTreeMap<u32, Value>, LoadError> {
    let mut by_id = BTreeMap::new();
    let mut add = |file: &str, id: Option<u32>, token: Value| {
        let text = excerpt(content(&token).unwrap_or_default());
        match id.map(|id| by_id.insert(id, token)) {
            Some(None) => Ok(()),
            _ => Err(LoadError::new(format!("{file} gives {text:?} no id of its own: correct it"))),
        }
    };
    if let Some(tokens) = config.tokenizer_config()["added_tokens_decoder"].as_object() {
        for (id, token) in tokens {
            add("tokenizer_config.json", id.parse().ok(), token.clone())?;
        }
    } else {
        for (text, number) in config.added_tokens_file().as_object().into_iter().flatten() {
            let token = json!({"content": text, "special": is_named(text)});
            add("added_tokens.json", id(number), token)?;
        }
    }
    Ok(by_id)
}

/// An entry of `added_tokens` with its id, and the usual flags.
pub fn numbered(id: u32, text: &str, is_special: bool) -> Value {
    let mut entry = entry(text, &Value::Null, is_special);
    entry["id"] = id.into();
    entry
}

/// An entry of `added_tokens` with the `given` flags, and the defaults of Python's `AddedToken`.
pub fn entry(text: &str, given: &Value, is_special: bool) -> Value {
    let is_special = is_special || given["special"] == true;
    let mut entry = json!({"content": text, "special": is_special});
    for flag in &FLAGS[..4] {
        entry[flag] = given[flag].as_bool().unwrap_or(*flag == "normalized" && !is_special).into();
    }
    entry
}
