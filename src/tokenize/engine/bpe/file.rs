//! Reads a `tokenizer.json` with its vocabulary and merges in flat buffers.
//!
//! As JSON values they are a million allocations for a large vocabulary, which takes most of a
//! second while every worker waits.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, de};
use serde_json::{Map, Value};

use crate::tokenize::engine::strings::Strings;

#[derive(Deserialize)]
pub struct BpeFile {
    model: BpeSection,
    #[serde(flatten)]
    other_sections: Map<String, Value>,
}

#[derive(Deserialize)]
struct BpeSection {
    vocab: Tokens,
    merges: Merges,
    #[serde(flatten)]
    options: Map<String, Value>,
}

/// The tokens, and the id of each.
#[derive(Default)]
pub struct Tokens(pub Strings, pub Vec<u32>);

/// The left and the right side of each merge in turn.
#[derive(Default)]
pub struct Merges(pub Strings);

impl BpeFile {
    /// The JSON is the whole file, with an empty vocabulary and no merges.
    pub fn into_parts(self) -> (Value, Tokens, Merges) {
        let (mut json, BpeSection { vocab, merges, options }) =
            (Value::Object(self.other_sections), self.model);
        json["model"] = options.into();
        json["model"]["vocab"] = Map::new().into();
        json["model"]["merges"] = Value::Array(Vec::new());
        (json, vocab, merges)
    }
}

impl<'de> Deserialize<'de> for Tokens {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        parser.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Tokens {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("tokens with their ids")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while entries.next_key_seed(OneString(&mut self.0))?.is_some() {
            self.1.push(entries.next_value()?);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Merges {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        parser.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Merges {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut merges: A) -> Result<Self, A::Error> {
        while merges.next_element_seed(OneMerge(&mut self.0))?.is_some() {}
        Ok(self)
    }
}

struct OneString<'a>(&'a mut Strings);

impl<'de> DeserializeSeed<'de> for OneString<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for OneString<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a token")
    }

    fn visit_str<E: Error>(self, token: &str) -> Result<(), E> {
        self.0.push(token);
        Ok(())
    }
}

/// Older files have `"a b"`, and newer ones `["a", "b"]`.
struct OneMerge<'a>(&'a mut Strings);

impl<'de> DeserializeSeed<'de> for OneMerge<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for OneMerge<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a pair of tokens")
    }

    fn visit_str<E: Error>(self, both: &str) -> Result<(), E> {
        match both.split_once(' ') {
            _ if both.starts_with("#version") => Ok(()),
            Some((left, right)) => {
                self.0.push(left);
                self.0.push(right);
                Ok(())
            }
            None => Err(E::invalid_value(de::Unexpected::Str(both), &self)),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sides: A) -> Result<(), A::Error> {
        for count in 0..2 {
            if sides.next_element_seed(OneString(self.0))?.is_none() {
                return Err(A::Error::invalid_length(count, &self));
            }
        }
        Ok(())
    }
}
