//! Where a template has written a piece of a conversation.
//!
//! Templates trim, escape and indent what they write, and take switches out of it. Nothing else may
//! differ.

use std::borrow::Cow;
use std::ops::Range;

use memchr::memmem;
use minijinja::Value;
use minijinja::value::ValueKind;

use crate::record::example::{items, pairs};
use crate::record::python::{ascii_only, dumps, is_space};

/// Words by which a prompt turns reasoning on or off.
const SWITCHES: [&str; 4] = ["/no_think", "/nothink", "/think", "/system_override"];

/// A piece is first looked for by this much of it, as preparing a search takes longer than the search.
const HEAD_BYTES: usize = 16;

/// Each key of an object takes a search from the object's start, so one with more is first tried whole.
const MANY_KEYS: usize = 64;

/// The parts of a rendered text in which a piece may lie, in order.
#[derive(Clone, Copy)]
pub struct Regions<'a> {
    pub text: &'a str,
    pub ranges: &'a [Range<usize>],
}

impl Regions<'_> {
    /// The first of the ranges that ends after `from`, alone.
    pub fn first_after(self, from: usize) -> Self {
        let rest = self.after(from).ranges;
        Self { ranges: &rest[..rest.len().min(1)], ..self }
    }

    /// What a `search` gives in the whole text.
    pub fn anywhere(self, search: &dyn Fn(Regions) -> Option<usize>) -> Option<usize> {
        search(Regions { text: self.text, ranges: std::slice::from_ref(&(0..self.text.len())) })
    }

    fn after(self, from: usize) -> Self {
        Self { ranges: &self.ranges[self.ranges.partition_point(|it| it.end <= from)..], ..self }
    }

    /// Where some words end that are written from `from` on.
    pub fn words(self, words: &str, from: usize) -> Option<usize> {
        self.piece(words, from, |words, text| {
            end_of(words, text)
                .or_else(|| end_of_escaped(words, text))
                .or_else(|| by_lines(words, text))
        })
    }

    /// The same for the keys, the strings and the whole numbers in a value.
    pub fn data(self, value: &Value, from: usize) -> Option<usize> {
        if value.kind() == ValueKind::Map
            && value.len() > Some(MANY_KEYS)
            && let Some(end) = dumps(value).ok().and_then(|json| self.words(&json, from))
        {
            return Some(end);
        }
        match value.kind() {
            ValueKind::Seq => items(value).try_fold(from, |at, item| self.data(&item, at)),
            // Some templates sort the keys.
            ValueKind::Map => pairs(value).try_fold(from, |end, (key, member)| {
                Some(end.max(self.data(&member, self.data(&key, from)?)?))
            }),
            ValueKind::String => self.piece(value.as_str()?, from, |piece, text| {
                // A later turn may quote as it is what was written here with escapes.
                let plain = end_of(piece, text);
                let before = &text[..plain.map_or(text.len(), |end| end - piece.len())];
                end_of_escaped(piece, before).or(plain).or_else(|| by_words(piece, text))
            }),
            _ if value.is_integer() => self.piece(&value.to_string(), from, end_of),
            _ => Some(from),
        }
    }

    fn piece(
        self,
        piece: &str,
        from: usize,
        find: impl Fn(&str, &str) -> Option<usize>,
    ) -> Option<usize> {
        let piece = piece.trim_matches(is_space);
        if piece.is_empty() {
            return Some(from);
        }
        self.after(from).ranges.iter().find_map(|range| {
            let start = range.start.max(from);
            Some(start + find(piece, self.text.get(start..range.end)?)?)
        })
    }
}

fn end_of(piece: &str, text: &str) -> Option<usize> {
    let (piece, text) = (piece.as_bytes(), text.as_bytes());
    text.len().checked_sub(piece.len())?;
    let at = memmem::find(text, &piece[..piece.len().min(HEAD_BYTES)])?;
    let more = if text[at..].starts_with(piece) { 0 } else { memmem::find(&text[at..], piece)? };
    Some(at + more + piece.len())
}

/// The piece as it reads within a string of JSON.
fn end_of_escaped(piece: &str, text: &str) -> Option<usize> {
    let may_differ = |byte: u8| !(b' '..=b'~').contains(&byte) || b"\"\\".contains(&byte);
    if text.len() < piece.len() || !piece.bytes().any(may_differ) {
        return None;
    }
    let quoted = serde_json::to_string(piece).expect("any string is JSON");
    let json = &quoted[1..quoted.len() - 1];
    end_of(json, text).or_else(|| end_of(&ascii_only(json), text))
}

/// Data is also escaped in the ways of Python and XML, and in some that a template makes up.
fn by_words(piece: &str, text: &str) -> Option<usize> {
    in_order(piece.split(|c: char| !c.is_alphanumeric()), text)
}

fn by_lines(piece: &str, text: &str) -> Option<usize> {
    // Most calls are for a region that the piece is not in, and end at its first line.
    piece.lines().try_fold(0, |at, line| {
        let switches = SWITCHES.iter().filter(|it| line.contains('/') && line.contains(*it));
        let line = switches.fold(Cow::from(line), |line, it| line.replace(it, "\n").into());
        Some(at + in_order(line.lines().map(|part| part.trim_matches(is_space)), &text[at..])?)
    })
}

fn in_order<'a>(mut parts: impl Iterator<Item = &'a str>, text: &str) -> Option<usize> {
    parts.try_fold(0, |at, part| Some(at + end_of(part, &text[at..])?))
}
