//! What a source still owes of the documents that a replan found drawn, and how a state stores that.

use std::io::Read;

use super::packed;
use crate::error::{Result, damaged_state};

/// All of a state's backlogs have at most this many entries and parts. A window with more would take
/// tens of gigabytes, and a damaged state must not.
const MAX_ENTRIES: usize = 1 << 26;
const MAX_PARTS: usize = 1 << 22;

/// What is owed of one document. A document that is owed in several parts has an entry for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owed {
    Whole,
    Nothing,
    /// The tokens from `start` to `end`, or to the document's end if that is `None`.
    Part {
        start: u32,
        end: Option<u32>,
        is_last: bool,
    },
}

/// What is owed of each of a source's documents, in order, from the source's start on. All
/// documents after those are owed whole.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    /// An entry takes one byte, as a window may have many millions.
    kinds: Vec<OwedKind>,
    /// Each entry that is a part has its index, its start and its length here. Length 0 is the rest.
    parts: Vec<[u32; 3]>,
}

/// Apart from `Whole`, these are the numbers that are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OwedKind {
    Nothing = 0,
    LastPart = 1,
    EarlierPart = 2,
    Whole,
}

impl Owed {
    /// Whether the next entry is of the same document.
    pub fn goes_on(self) -> bool {
        matches!(self, Self::Part { is_last: false, .. })
    }
}

impl Backlog {
    pub const NONE: &Self = &Self { kinds: Vec::new(), parts: Vec::new() };

    pub fn len(&self) -> u64 {
        self.kinds.len() as u64
    }

    pub fn get(&self, index: u64) -> Owed {
        match self.kinds.get(index as usize) {
            None | Some(OwedKind::Whole) => Owed::Whole,
            Some(OwedKind::Nothing) => Owed::Nothing,
            Some(&kind) => {
                let [_, start, len] =
                    self.parts[self.parts.partition_point(|it| it[0] < index as u32)];
                let end = (len > 0).then_some(start + len);
                Owed::Part { start, end, is_last: kind == OwedKind::LastPart }
            }
        }
    }

    /// The text of a backlog with these entries; docs/internals/stream.md specifies it. Like
    /// numbers stand together, which compresses better.
    pub fn pack(entries: &[Owed]) -> String {
        let (mut kinds, mut bounds, mut wholes) = (Vec::new(), Vec::new(), 0);
        for &owed in entries {
            let kind = match owed {
                Owed::Whole => {
                    wholes += 1;
                    continue;
                }
                Owed::Nothing => OwedKind::Nothing,
                Owed::Part { start, end, is_last } => {
                    bounds.extend([start, end.map_or(0, |end| end - start)].map(u64::from));
                    if is_last { OwedKind::LastPart } else { OwedKind::EarlierPart }
                }
            };
            kinds.push(3 * std::mem::take(&mut wholes) + kind as u64);
        }
        if kinds.is_empty() {
            return String::new();
        }
        let mut bytes = Vec::new();
        for mut number in [vec![kinds.len() as u64], kinds, bounds].concat() {
            while number >= 0x80 {
                bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            bytes.push(number as u8);
        }
        packed::pack(&bytes)
    }

    /// The backlogs of one state, which share the limits.
    pub fn unpack_all<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Vec<Self>> {
        let (mut entries, mut parts) = (MAX_ENTRIES, MAX_PARTS);
        let unpack = |text: &str| {
            let backlog = Self::unpack(text, entries, parts)?;
            (entries, parts) = (entries - backlog.kinds.len(), parts - backlog.parts.len());
            Some(backlog)
        };
        let all = texts.map(unpack).collect::<Option<_>>();
        all.ok_or_else(|| damaged_state(&"a backlog cannot be decoded"))
    }

    fn unpack(text: &str, most_entries: usize, most_parts: usize) -> Option<Self> {
        let Self { mut kinds, mut parts } = Self::default();
        if text.is_empty() {
            return Some(Self { kinds, parts });
        }
        let mut bytes = packed::unpack(text)?.bytes();
        // No number here needs more than five bytes of LEB128.
        let mut number = || {
            let mut number = 0;
            for shift in [0, 7, 14, 21, 28] {
                let byte = bytes.next()?.ok()?;
                number |= usize::from(byte & 0x7f) << shift;
                if byte < 0x80 {
                    return Some(number);
                }
            }
            None
        };
        for _ in 0..number().filter(|&count| count <= most_entries)? {
            let stored = number()?;
            let index = Some(kinds.len() + stored / 3).filter(|&index| index < most_entries)?;
            kinds.resize(index, OwedKind::Whole);
            kinds.push([OwedKind::Nothing, OwedKind::LastPart, OwedKind::EarlierPart][stored % 3]);
            parts.extend((stored % 3 > 0).then_some([index as u32, 0, 0]));
            if parts.len() > most_parts {
                return None;
            }
        }
        for [_, start, len] in &mut parts {
            (*start, *len) = (number()?.try_into().ok()?, number()?.try_into().ok()?);
            start.checked_add(*len)?;
        }
        bytes.next().is_none().then_some(Self { kinds, parts })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn entry() -> impl Strategy<Value = Vec<Owed>> {
        let part = (0..1u32 << 30, prop::option::of(1..1u32 << 30), any::<bool>());
        let part = part.prop_map(|(start, len, is_last)| Owed::Part {
            start,
            end: len.map(|len| start + len),
            is_last,
        });
        (0..200usize, prop_oneof![Just(Owed::Nothing), part])
            .prop_map(|(wholes, last)| [vec![Owed::Whole; wholes], vec![last]].concat())
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_backlog_survives_its_text(entries in prop::collection::vec(entry(), 0..40)) {
            let entries = entries.concat();
            let backlog = Backlog::unpack(&Backlog::pack(&entries), MAX_ENTRIES, MAX_PARTS).unwrap();
            prop_assert_eq!(Vec::from_iter((0..backlog.len()).map(|at| backlog.get(at))), entries);
        }
    }
}
