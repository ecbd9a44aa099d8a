//! The Unigram model that a `tokenizer.json` lists, with the ids of `tokenizers`.
//!
//! It is here because that library takes microseconds for a word, and seconds to load a large
//! vocabulary. The library takes whatever `ListedUnigram::of` refuses.

use serde_json::{Number, Value};

use super::{BestSplit, Unigram};
use crate::tokenize::engine::sections::id;
use crate::tokenize::engine::strings::Strings;

pub struct ListedUnigram {
    model: Unigram<f64>,
    pieces: Strings,
    unknown: u32,
}

impl ListedUnigram {
    /// Returns `None` for a `section` that is faulty, unusual or of another model.
    pub fn of(section: &Value) -> Option<Self> {
        if section["type"] != "Unigram" || section["byte_fallback"] == true {
            return None;
        }
        let (mut pieces, mut scores) = (Strings::default(), Vec::new());
        for entry in section["vocab"].as_array()? {
            let [Value::String(piece), Value::Number(score)] = &entry.as_array()?[..] else {
                return None;
            };
            pieces.push(piece);
            scores.push(as_python_reads(score)?);
        }
        let unknown = id(&section["unk_id"]).filter(|&id| (id as usize) < scores.len())?;
        let rarest = scores.iter().copied().fold(f64::INFINITY, f64::min);
        let with_ids = (0..pieces.count()).map(|id| (pieces.get(id), id as u32)).collect();
        Some(Self { model: Unigram::new(with_ids, scores, rarest)?, pieces, unknown })
    }

    pub fn token(&self, id: u32) -> Option<&str> {
        ((id as usize) < self.pieces.count()).then(|| self.pieces.get_str(id as usize))
    }

    /// Appends the ids of one word. `best` is a buffer.
    pub fn encode(&self, word: &str, best: &mut Vec<BestSplit<f64>>, ids: &mut Vec<u32>) {
        let mut unknown_from = None;
        self.model.split(word, best, |part, id| match id.filter(|&id| id != self.unknown) {
            Some(id) => {
                ids.push(id);
                unknown_from = None;
            }
            None => {
                // Unknown neighbours are one token, and the library looks that up once more.
                ids.truncate(ids.len() - usize::from(unknown_from.is_some()));
                let run = *unknown_from.get_or_insert(part.start)..part.end;
                ids.push(self.model.id(&word.as_bytes()[run]).unwrap_or(self.unknown));
            }
        });
    }
}

/// `tokenizers` divides a number's digits by a power of ten, which rounds twice. The last bit decides
/// between splits that are equally likely. Returns `None` for a number with an exponent.
fn as_python_reads(score: &Number) -> Option<f64> {
    let text = score.to_string();
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let mut digits = whole.trim_start_matches('-').chars().chain(fraction.chars());
    let with = |all: u64, digit: char| all.checked_mul(10)?.checked_add(digit.to_digit(10)?.into());
    let size = digits.try_fold(0, with)? as f64 / 10u128.checked_pow(fraction.len() as u32)? as f64;
    Some(if text.starts_with('-') { -size } else { size })
}
