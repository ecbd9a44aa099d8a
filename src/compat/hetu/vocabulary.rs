//! Hetu's `vocab.json` and `merges.txt`, made fit for the engines.
//!
//! Hetu takes any pair of files, and gives id 0 to a piece that the vocabulary lacks. The engines
//! refuse such a vocabulary, or drop the piece. So the missing pieces get ids of their own here,
//! and a text that uses one is reported.

use std::collections::HashMap;
use std::path::Path;

use crate::error::{Result, error, fail};
use crate::storage::read_small;
use crate::text::{excerpt, without_bom};
use crate::tokenize::{Definition, END_OF_TEXT, parse_json, token_id};

/// The characters that stand for the 256 bytes in GPT-2's files.
const BYTE_ALPHABET: [std::ops::RangeInclusive<char>; 3] = ['!'..='~', '¡'..='¬', '®'..='\u{143}'];

pub struct HetuVocabulary {
    pub definition: Definition,
    /// The engine's id of [`END_OF_TEXT`].
    pub end_of_text: u32,
    /// A warning about merges that Hetu accepts, and that are probably not what was meant.
    pub doubt: Option<&'static str>,
    pub numbering: Numbering,
}

/// The engine numbers the file's entries from 0 without gaps, and then the missing pieces.
pub struct Numbering {
    ids: Vec<u32>,
    missing: Vec<String>,
}

impl HetuVocabulary {
    pub fn read(vocab_file: &Path, merge_file: &Path) -> Result<Self> {
        let entries = read_entries(vocab_file)?;
        let ids = entries.iter().map(|&(id, _)| id).collect();
        let mut pieces: HashMap<_, _, ahash::RandomState> =
            entries.into_iter().map(|it| it.1).zip(0u32..).collect();
        let Some(&end_of_text) = pieces.get(END_OF_TEXT) else {
            fail!(Settings, "{} has no {END_OF_TEXT} entry: add one", vocab_file.display());
        };
        let text = String::from_utf8(read(merge_file)?).map_err(|_| {
            error!(Settings, "{} is not UTF-8: save it as UTF-8", merge_file.display())
        })?;
        let text = without_bom(&text).replace("\r\n", "\n").replace('\r', "\n");
        let mut lines = text.lines();
        let doubt = match lines.next().map(two_pieces) {
            None => Some("merge_file is empty, so every byte is a token of its own"),
            Some(Some(pair)) if pieces.contains_key(&pair.concat()) => Some(
                "the first line of merge_file is read as a header, but looks like a merge: \
                 put a line \"#version: 0.2\" before it",
            ),
            Some(_) => None,
        };

        let (mut missing, mut merges) = (Vec::new(), String::new());
        let mut complete_with = |piece: &str| {
            if !pieces.contains_key(piece) {
                pieces.insert(piece.to_owned(), pieces.len() as u32);
                missing.push(piece.to_owned());
            }
        };
        BYTE_ALPHABET.into_iter().flatten().for_each(|byte| complete_with(&byte.to_string()));
        for (line, number) in lines.zip(2..).filter(|(line, _)| !line.trim_ascii().is_empty()) {
            let Some([left, right]) = two_pieces(line) else {
                let (path, found) = (merge_file.display(), excerpt(line));
                fail!(Settings, "{path}, line {number}: a merge is two pieces, not {found:?}");
            };
            [left, right, &[left, right].concat()].into_iter().for_each(&mut complete_with);
            merges.extend([left, " ", right, "\n"]);
        }
        let contents = vec![serde_json::to_vec(&pieces).expect("it is a plain map"), merges.into()];
        let definition = Definition::in_memory(&vocab_file.to_string_lossy(), contents);
        let numbering = Numbering { ids, missing };
        Ok(Self { definition, end_of_text, doubt, numbering })
    }
}

impl Numbering {
    /// As in Hetu, the pad id is the number of entries.
    pub fn pad_id(&self) -> u32 {
        self.ids.len() as u32
    }

    pub fn highest_id(&self) -> u32 {
        self.ids[self.ids.len() - 1]
    }

    /// Turns the engine's ids into the file's, or names a piece that has none.
    pub fn translate(&self, ids: &mut [u32]) -> Result<(), &str> {
        for id in ids {
            let missing = || &*self.missing[*id as usize - self.ids.len()];
            *id = *self.ids.get(*id as usize).ok_or_else(missing)?;
        }
        Ok(())
    }
}

/// The entries of a `vocab.json`, each an id and its piece, in order of id.
fn read_entries(path: &Path) -> Result<Vec<(u32, String)>> {
    let shown = path.display();
    let mut vocab = parse_json("vocab.json", &read(path)?)
        .map_err(|cause| error!(Settings, "cannot use {shown}: {cause}"))?;
    let vocab = std::mem::take(vocab.as_object_mut().expect("it was parsed as an object"));
    let count = vocab.len();
    let entry = |(piece, id): (String, serde_json::Value)| match token_id(&id) {
        Some(id) if id as usize != count => Ok((id, piece)),
        Some(id) => fail!(
            Settings,
            "{shown} has {id} entries, which makes {id} the pad id, but {:?} has that id: \
             number the entries from 0",
            excerpt(&piece)
        ),
        None => fail!(Settings, "{shown} is not a vocab.json: {:?} has no id", excerpt(&piece)),
    };
    let mut entries = vocab.into_iter().map(entry).collect::<Result<Vec<_>>>()?;
    entries.sort_unstable();
    Ok(entries)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    read_small(path)?.ok_or_else(|| error!(Settings, "there is no file {}", path.display()))
}

fn two_pieces(line: &str) -> Option<[&str; 2]> {
    let mut pieces = line.split_ascii_whitespace();
    pieces.next().zip(pieces.next()).filter(|_| pieces.next().is_none()).map(Into::into)
}
