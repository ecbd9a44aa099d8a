//! A few of a long record's ids, from the bytes near them in the file.
//!
//! To tokenize a whole record for each of its chunks takes time by the square of its length. So the
//! first time, its text is also tokenized in short parts that overlap. Away from its ends a part has
//! the record's own ids, and only those that were compared and found equal are ever used. That holds
//! for any tokenizer: what no part gives is read with the whole record.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::cast_slice;
use memchr::{memchr2, memmem};

use super::{ItemIndex, Itemize};
use crate::blocks::Source;
use crate::error::Result;
use crate::record::Content;

/// A part begins so many bytes before the last one's end: the first of these that gives its ids.
const OVERLAPS: [usize; 5] = [128, 512, 2 << 10, 8 << 10, 32 << 10];
/// It goes on for this many times as far.
const REACH: usize = 8;
/// Parts gain nothing for a record with fewer ids or items.
const LEAST_IDS: usize = 1024;
const LEAST_ITEMS: u64 = 4;
/// Any number of records without items may lie before the index's next entry.
const MAX_BYTES_AN_ID: u64 = 256;
/// These take 128 MiB, and cover 4 GiB of text.
const MAX_PARTS: usize = 4 << 20;

#[derive(Default)]
pub struct LongRecords {
    by_first_item: BTreeMap<u64, LongRecord>,
    part_count: usize,
}

pub struct LongRecord {
    /// The number of its ids.
    pub len: u32,
    item_count: u64,
    file: usize,
    /// They give the record's ids from the first on, without a gap but not always to the last.
    parts: Box<[TextPart]>,
}

struct TextPart {
    /// Its place in the file, within a JSON string.
    bytes: Range<u64>,
    /// The record's ids that it gives, after so many of its own.
    gives: Range<u32>,
    skip: u32,
}

impl LongRecords {
    /// The record of an `item`, and the item's number in it.
    pub fn find(&self, item: u64) -> Option<(&LongRecord, u64)> {
        let (first, record) = self.by_first_item.range(..=item).next_back()?;
        Some((record, item - first)).filter(|(record, nth)| *nth < record.item_count)
    }

    /// Finds the parts of the record that has these `ids`, if it is long and new.
    pub fn add(
        &mut self,
        rules: &impl Itemize,
        source: &Source,
        index: ItemIndex,
        first_item: u64,
        ids: &[u32],
    ) -> Result<()> {
        let is_known = self.by_first_item.contains_key(&first_item);
        if is_known || ids.len() < LEAST_IDS || self.part_count >= MAX_PARTS {
            return Ok(());
        }
        let (len, item_count) = (ids.len() as u32, rules.count(ids.len() as u32));
        if item_count < LEAST_ITEMS {
            return Ok(());
        }
        let (start, end) = index.around(first_item);
        let file = start.file as usize;
        let end = end.unwrap_or(source.listing.files[file].size());
        let end = end.min(start.offset + MAX_BYTES_AN_ID * u64::from(len));
        let bytes = read(source, file, start.offset..end)?;
        let text = longest_string(&bytes);
        let parts = parts_of(rules, &bytes[text.clone()], start.offset + text.start as u64, ids);
        self.part_count += parts.len();
        self.by_first_item.insert(first_item, LongRecord { len, item_count, file, parts });
        Ok(())
    }
}

impl LongRecord {
    /// The `wanted` ones of its ids, if its parts give them.
    pub fn read(
        &self,
        rules: &impl Itemize,
        source: &Source,
        wanted: Range<u32>,
    ) -> Result<Option<Vec<u32>>> {
        let part_of = |token| self.parts.partition_point(|part| part.gives.end <= token);
        let Some(parts) = self.parts.get(part_of(wanted.start)..=part_of(wanted.end - 1)) else {
            return Ok(None);
        };
        let start = parts.iter().map(|part| part.bytes.start).fold(u64::MAX, u64::min);
        let bytes = read(source, self.file, start..parts[parts.len() - 1].bytes.end)?;
        let given = parts.iter().try_fold(Vec::with_capacity(wanted.len()), |mut given, part| {
            let own = (part.bytes.start - start) as usize..(part.bytes.end - start) as usize;
            let ids = ids_of(rules, &bytes[own])?;
            let place = |token: u32| (token - part.gives.start + part.skip) as usize;
            let (from, to) = (wanted.start.max(part.gives.start), wanted.end.min(part.gives.end));
            given.extend(ids.get(place(from)..place(to))?);
            Some(given)
        });
        Ok(given)
    }
}

fn read(source: &Source, file: usize, range: Range<u64>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    source.listing.files[file].read_at(&mut bytes, range.start).map(|()| bytes)
}

/// `text` is the inside of a JSON string, and lies at `offset` in its file.
fn parts_of(rules: &impl Itemize, text: &[u8], offset: u64, ids: &[u32]) -> Box<[TextPart]> {
    let (mut parts, mut end, mut given) = (Vec::new(), 0usize, 0);
    while given < ids.len() {
        let found = OVERLAPS.into_iter().find_map(|overlap| {
            let bytes = cut(text, end.saturating_sub(overlap))..cut(text, end + REACH * overlap);
            let shared = shared_with(&ids_of(rules, &text[bytes.clone()])?, &ids[given..])?;
            Some((bytes, shared))
        });
        let Some((bytes, shared)) = found else { break };
        parts.push(TextPart {
            bytes: offset + bytes.start as u64..offset + bytes.end as u64,
            gives: given as u32..(given + shared.len()) as u32,
            skip: shared.start as u32,
        });
        (end, given) = (bytes.end, given + shared.len());
    }
    parts.into()
}

/// Where a `part` has the first of the `rest`. They must be half of it, or else all of the rest.
fn shared_with(part: &[u32], rest: &[u32]) -> Option<Range<usize>> {
    let least = &rest[..(part.len() / 2).clamp(1, rest.len())];
    let mut places = memmem::find_iter(cast_slice(part), cast_slice::<_, u8>(least));
    let start = places.find(|at| at.is_multiple_of(size_of::<u32>()))? / size_of::<u32>();
    let count = part[start..].iter().zip(rest).take_while(|(own, id)| own == id).count();
    Some(start..start + count)
}

fn ids_of(rules: &impl Itemize, escaped: &[u8]) -> Option<Vec<u32>> {
    let text: String = serde_json::from_slice(&[b"\"", escaped, b"\""].concat()).ok()?;
    let mut ids = Vec::new();
    rules.read_ids(Content::Text(&text), &mut ids).ok().map(|()| ids)
}

/// The first place from `at` on that is within no character and no escape.
fn cut(text: &[u8], at: usize) -> usize {
    let is_cut = |&at: &usize| match text[at..] {
        _ if at == 0 => true,
        [b'\\', b'u', b'd' | b'D', b'c'..=b'f' | b'C'..=b'F', ..] => false,
        [b'\\' | 0xc0..=0xff, ..] => text[at - 1] != b'\\',
        [0x80..0xc0, ..] => false,
        // No escape is longer than six bytes.
        [byte, ..] => byte == b' ' || !text[at.saturating_sub(5)..at].contains(&b'\\'),
        [] => true,
    };
    (at..text.len()).find(is_cut).unwrap_or(text.len())
}

/// The inside of the longest string in some JSON. If that is not the text, no part is found.
fn longest_string(json: &[u8]) -> Range<usize> {
    let (mut longest, mut opened, mut at) = (0..0, None, 0);
    while let Some(found) = json.get(at..).and_then(|rest| memchr2(b'"', b'\\', rest)) {
        at += found + 1;
        if json[at - 1] == b'\\' {
            at += 1;
        } else if let Some(start) = opened.take() {
            longest = std::cmp::max_by_key(longest, start..at - 1, ExactSizeIterator::len);
        } else {
            opened = Some(at);
        }
    }
    longest
}
