//! What a source still owes of the documents that a replan found drawn, and how a state stores that.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD as BASE64;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// More than the largest window has. A saved cursor has room for no more.
const MAX_ENTRIES: u64 = 1 << 29;
const COMPRESSION_LEVEL: i32 = 9;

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

/// What is owed of each of a source's documents, in order, from the source's bookmark on. All
/// documents after those are owed whole.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backlog(pub Vec<Owed>);

impl Owed {
    /// Whether the next entry is of the same document.
    pub fn goes_on(self) -> bool {
        matches!(self, Self::Part { is_last: false, .. })
    }
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The numbers of docs/stream.md. Like numbers stand together, which compresses better.
    fn to_numbers(&self) -> Vec<u64> {
        let (mut kinds, mut bounds, mut wholes) = (Vec::new(), Vec::new(), 0);
        for &owed in &self.0 {
            let kind = match owed {
                Owed::Whole => {
                    wholes += 1;
                    continue;
                }
                Owed::Nothing => 0,
                Owed::Part { start, end, is_last } => {
                    bounds.extend([start, end.map_or(0, |end| end - start)].map(u64::from));
                    if is_last { 1 } else { 2 }
                }
            };
            kinds.push(3 * std::mem::take(&mut wholes) + kind);
        }
        [vec![kinds.len() as u64], kinds, bounds].concat()
    }

    fn from_numbers(numbers: &[u64]) -> Option<Self> {
        let (&count, rest) = numbers.split_first()?;
        let (kinds, bounds) = rest.split_at_checked(usize::try_from(count).ok()?)?;
        let mut bounds = bounds.iter().map(|&bound| u32::try_from(bound).ok());
        let mut entries = Vec::new();
        for &kind in kinds {
            let before = Some(entries.len() as u64 + kind / 3).filter(|&it| it < MAX_ENTRIES)?;
            entries.resize(before as usize, Owed::Whole);
            entries.push(if kind % 3 == 0 {
                Owed::Nothing
            } else {
                let (start, len) = (bounds.next()??, bounds.next()??);
                let end = Some(start.checked_add(len)?).filter(|_| len > 0);
                Owed::Part { start, end, is_last: kind % 3 == 1 }
            });
        }
        bounds.next().is_none().then_some(Self(entries))
    }

    fn from_text(text: &str) -> Option<Self> {
        let bytes = zstd::decode_all(&BASE64.decode(text).ok()?[..]).ok()?;
        let number =
            |bytes: &[u8]| bytes.iter().rfold(0, |high, byte| high << 7 | u64::from(byte & 0x7f));
        Self::from_numbers(&Vec::from_iter(bytes.split_inclusive(|&byte| byte < 0x80).map(number)))
    }
}

impl Serialize for Backlog {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::new();
        for mut number in self.to_numbers() {
            while number >= 0x80 {
                bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            bytes.push(number as u8);
        }
        let packed =
            zstd::bulk::compress(&bytes, COMPRESSION_LEVEL).map_err(serde::ser::Error::custom)?;
        serializer.serialize_str(&BASE64.encode(packed))
    }
}

impl<'de> Deserialize<'de> for Backlog {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_text(&String::deserialize(deserializer)?)
            .ok_or(de::Error::custom("a backlog cannot be decoded"))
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
            let backlog = Backlog(entries.concat());
            let text = serde_json::to_string(&backlog).unwrap();
            prop_assert_eq!(serde_json::from_str::<Backlog>(&text).unwrap(), backlog);
        }
    }
}
