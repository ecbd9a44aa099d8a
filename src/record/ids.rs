//! Records that are already token ids.

use std::ops::Range;

use super::content::{Content, Ids, Record};
use super::error::{RecordError, bad};
use super::revision::{Revision, Revisions};
use crate::batch::IGNORED_LABEL;
use crate::ledger::{Respelling, Respellings};
use crate::text::excerpt;

pub const IDS_KEY: &str = "input_ids";
pub const LABELS_KEY: &str = "labels";
const MASK_KEY: &str = "attention_mask";
const LENGTHS_KEY: &str = "seq_lengths";
const POSITIONS_KEY: &str = "position_ids";

/// The lists that are read beside ids. All after the first four are masks of the loss.
#[rustfmt::skip]
pub const BESIDE_KEYS: [&str; 13] = [
    LABELS_KEY, MASK_KEY, LENGTHS_KEY, POSITIONS_KEY,
    "assistant_masks", "assistant_mask", "assistant_tokens_mask", "completion_mask", "loss_mask",
    "loss_masks", "label_mask", "labels_mask", "train_mask",
];
pub const LOSS_MASK_KEYS: &[&str] = BESIDE_KEYS.split_at(4).1;

/// Release 0.1 read no other lists beside ids.
pub const OLDEST_BESIDE_KEYS: &[&str] = BESIDE_KEYS.split_at(2).0;

/// The error of a record whose list under `key`, which stands beside its ids, is at fault.
pub fn faulty_list(key: &str, mut error: RecordError) -> RecordError {
    error.revisions.note_if(!OLDEST_BESIDE_KEYS.contains(&key), Revision::FaultyList);
    error
}

/// A record's ids, and the lists beside them that say what to do with each.
#[derive(Clone, Default)]
pub struct Columns {
    pub ids: Vec<i64>,
    pub beside: Vec<(&'static str, Vec<i64>)>,
    /// Whether the ids were cut out of a flat token file, and so have their EOS already.
    pub is_flat: bool,
}

/// The buffers that [`Ids`] point into.
#[derive(Default)]
pub struct IdRanges {
    untrained: Vec<Range<u32>>,
    cuts: Vec<u32>,
}

impl Columns {
    /// Reads numbers separated by white space or commas, with or without brackets around them. A
    /// carriage return among them is refused, as it may be the end of a document.
    pub fn read_line(&mut self, line: &[u8]) -> Result<(), RecordError> {
        let line = line.trim_ascii();
        let inside = line.strip_prefix(b"[").and_then(|rest| rest.strip_suffix(b"]"));
        let words =
            inside.unwrap_or(line).split(|&byte| matches!(byte, b' ' | b'\t' | b',' | 0x0b | 0x0c));
        self.ids.clear();
        self.beside.clear();
        for word in words.filter(|word| !word.is_empty()) {
            self.ids.push(integer(word).ok_or_else(|| {
                let word = String::from_utf8_lossy(&word[..word.len().min(256)]);
                bad!("{:?} is not a token id", excerpt(&word))
            })?);
        }
        Ok(())
    }

    /// The record: the ids without their padding, and the cuts and the loss that the other lists
    /// give.
    pub fn record<'a>(
        &'a mut self,
        IdRanges { untrained, cuts }: &'a mut IdRanges,
    ) -> Result<Record<'a>, RecordError> {
        for (key, list) in self.beside.iter().filter(|(key, _)| *key != LENGTHS_KEY) {
            let (found, ids) = (list.len(), self.ids.len());
            if found != ids {
                return Err(faulty_list(
                    key,
                    bad!("{key:?} has {found} values for {ids} token ids"),
                ));
            }
        }
        let mut documents = self.document_numbers().map_err(|it| faulty_list(LENGTHS_KEY, it))?;
        if let Some(at) = self.beside.iter().position(|(key, _)| *key == MASK_KEY) {
            let mask = self.beside.remove(at).1;
            let beside = self.beside.iter_mut().map(|(_, list)| list);
            for list in beside.chain([&mut self.ids]).chain(&mut documents) {
                let mut attended = mask.iter();
                list.retain(|_| attended.next() != Some(&0));
            }
        }
        cuts.clear();
        let pairs = documents.iter().flat_map(|numbers| numbers.windows(2));
        cuts.extend((1..).zip(pairs).filter(|(_, pair)| pair[0] != pair[1]).map(|(at, _)| at));
        let (mut respellings, mut revisions) = <(Respellings, Revisions)>::default();
        respellings.note_if(!cuts.is_empty(), Respelling::Packed);
        revisions.note_if(!cuts.is_empty(), Revision::Unpacked);
        respellings.note_if(self.find_untrained(untrained, &mut revisions)?, Respelling::LossMask);
        let ids = Ids { ids: &self.ids, untrained, cuts, takes_eos: !self.is_flat };
        Ok(Record { respellings, revisions, ..Content::Ids(ids).into() })
    }

    fn list(&self, wanted: &str) -> Option<&[i64]> {
        self.beside.iter().find(|(key, _)| *key == wanted).map(|(_, list)| &list[..])
    }

    /// If the ids were packed, a number for each id that changes where a new document starts.
    fn document_numbers(&self) -> Result<Option<Vec<i64>>, RecordError> {
        let (len, mask) = (self.ids.len(), self.list(MASK_KEY));
        if let Some(lengths) = self.list(LENGTHS_KEY) {
            let add = |sum: usize, &len: &i64| sum.checked_add(len.try_into().ok()?);
            let attended = |at: &usize| mask.is_none_or(|mask| mask[*at] != 0);
            let tokens: Vec<_> = match lengths.iter().try_fold(0, add) {
                Some(sum) if sum == len => (0..len).collect(),
                Some(sum) if sum == (0..len).filter(attended).count() => {
                    (0..len).filter(attended).collect()
                }
                _ => return Err(bad!("{LENGTHS_KEY:?} does not add up to its {len} token ids")),
            };
            let mut numbers = vec![0; len];
            let each = (0..).zip(lengths).flat_map(|(at, &len)| (0..len).map(move |_| at));
            tokens.into_iter().zip(each).for_each(|(token, number)| numbers[token] = number);
            return Ok(Some(numbers));
        }
        if let Some(mask) = mask.filter(|mask| mask.iter().any(|&number| number > 1)) {
            return Ok(Some(mask.to_vec()));
        }
        let count = |(number, before): &mut (i64, i64), &position: &i64| {
            *number += i64::from(position == 0 && std::mem::replace(before, position) != 0);
            *before = position;
            Some(*number)
        };
        Ok(self.list(POSITIONS_KEY).map(|list| list.iter().scan((0, 0), count).collect()))
    }

    /// Fills `untrained` with the runs that get no loss. Returns whether a loss mask left any id
    /// out.
    fn find_untrained(
        &self,
        untrained: &mut Vec<Range<u32>>,
        revisions: &mut Revisions,
    ) -> Result<bool, RecordError> {
        untrained.clear();
        let labels = self.list(LABELS_KEY);
        let masks = self.beside.iter().filter(|(key, _)| LOSS_MASK_KEYS.contains(key));
        let masks: Vec<_> = masks.collect();
        let mut is_masked = false;
        for at in (0..self.ids.len()).take_while(|_| labels.is_some() || !masks.is_empty()) {
            let (id, label) = (self.ids[at], labels.map_or(self.ids[at], |labels| labels[at]));
            if label != id && label != IGNORED_LABEL {
                return Err(bad!(
                    "label {at} is {label} for the token id {id}: a label must be its token's \
                     id or {IGNORED_LABEL}, and not shifted"
                ));
            }
            let mut is_trained = label == id;
            for (key, mask) in &masks {
                match mask[at] {
                    0 => (is_trained, is_masked) = (false, true),
                    1 => {}
                    other => {
                        let error = bad!("{key:?} holds {other}, which is not 0 or 1");
                        return Err(faulty_list(key, error));
                    }
                }
            }
            revisions.note_if(label == id && !is_trained, Revision::LossMask);
            match untrained.last_mut() {
                _ if is_trained => {}
                Some(run) if run.end == at as u32 => run.end += 1,
                _ => untrained.push(at as u32..at as u32 + 1),
            }
        }
        Ok(is_masked)
    }
}

fn integer(word: &[u8]) -> Option<i64> {
    let (sign, digits) = word.strip_prefix(b"-").map_or((1, word), |digits| (-1, digits));
    // 18 digits cannot overflow.
    if !(1..=18).contains(&digits.len()) {
        return None;
    }
    let add =
        |sum: i64, byte: &u8| byte.is_ascii_digit().then(|| sum * 10 + i64::from(byte - b'0'));
    digits.iter().try_fold(0, add).map(|magnitude| sign * magnitude)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn packed_ids_give_back_their_documents(
            documents in prop::collection::vec(prop::collection::vec((0..9i64, 0..2i64), 2..5), 1..4),
            padding in 0..3usize,
            key in prop::sample::select(vec![LENGTHS_KEY, POSITIONS_KEY, MASK_KEY]),
        ) {
            let each = |value: &dyn Fn(usize, usize) -> i64| {
                let tokens = (0..documents.len()).flat_map(|at| (0..documents[at].len()).map(move |it| (at, it)));
                vec![0; padding].into_iter().chain(tokens.map(|(at, it)| value(at, it))).collect()
            };
            let mut beside = vec![("loss_mask", each(&|at, it| documents[at][it].1))];
            beside.push((MASK_KEY, each(&|at, _| if key == MASK_KEY { at as i64 + 1 } else { 1 })));
            match key {
                LENGTHS_KEY => beside.push((key, documents.iter().map(|it| it.len() as i64).collect())),
                POSITIONS_KEY => beside.push((key, each(&|_, it| it as i64))),
                _ => {}
            }
            let mut columns = Columns { ids: each(&|at, it| documents[at][it].0), beside, is_flat: false };
            let mut marks = IdRanges::default();
            let Content::Ids(ids) = columns.record(&mut marks).unwrap().content else { panic!() };
            let found = ids.documents().map(|(ids, runs)| {
                let mut tokens: Vec<_> = ids.iter().map(|&id| (id, 1)).collect();
                runs.flatten().for_each(|at| tokens[at as usize].1 = 0);
                tokens
            });
            prop_assert_eq!(found.collect::<Vec<_>>(), documents);
        }

        #[test]
        fn a_line_is_read_as_the_standard_library_reads_its_words(line in "[0-9 \t,x.-]{0,17}") {
            let words = line.split([' ', '\t', ',']).filter(|word| !word.is_empty());
            let expected: Result<Vec<i64>, _> = words.map(str::parse).collect();
            let mut columns = Columns::default();
            let found = columns.read_line(line.as_bytes()).map(|()| columns.ids);
            prop_assert_eq!(found.ok(), expected.ok());
        }
    }
}
