//! Records that are already token ids.

use std::ops::Range;

use super::Content;
use crate::job::IGNORED_LABEL;
use crate::text::excerpt;

pub const IDS_KEY: &str = "input_ids";
pub const LABELS_KEY: &str = "labels";
pub const MASK_KEY: &str = "attention_mask";

/// A record's ids, and the lists beside them that say what to do with each.
#[derive(Clone, Default)]
pub struct Columns {
    pub ids: Vec<i64>,
    pub labels: Option<Vec<i64>>,
    pub mask: Option<Vec<i64>>,
}

impl Columns {
    /// Reads numbers apart by white space or commas, with or without brackets around them. A carriage
    /// return among them is refused, as it may be the end of a document.
    pub fn read_line(&mut self, line: &[u8]) -> Result<(), String> {
        let line = line.trim_ascii();
        let inside = line.strip_prefix(b"[").and_then(|rest| rest.strip_suffix(b"]"));
        let words =
            inside.unwrap_or(line).split(|&byte| matches!(byte, b' ' | b'\t' | b',' | 0x0b | 0x0c));
        self.ids.clear();
        (self.labels, self.mask) = (None, None);
        for word in words.filter(|word| !word.is_empty()) {
            self.ids.push(integer(word).ok_or_else(|| {
                let word = String::from_utf8_lossy(&word[..word.len().min(256)]);
                format!("{:?} is not a token id", excerpt(&word))
            })?);
        }
        Ok(())
    }

    /// The ids without their padding, and the runs of them that the labels leave out of the loss.
    pub fn content<'a>(
        &'a mut self,
        untrained: &'a mut Vec<Range<u32>>,
    ) -> Result<Content<'a>, String> {
        for (key, list) in [(LABELS_KEY, &self.labels), (MASK_KEY, &self.mask)] {
            if let Some(list) = list.as_ref().filter(|list| list.len() != self.ids.len()) {
                let (found, ids) = (list.len(), self.ids.len());
                return Err(format!("{key:?} has {found} values for {ids} token ids"));
            }
        }
        if let Some(mask) = self.mask.take() {
            for list in [Some(&mut self.ids), self.labels.as_mut()].into_iter().flatten() {
                let mut attended = mask.iter();
                list.retain(|_| attended.next() != Some(&0));
            }
        }
        untrained.clear();
        for (at, (&id, &label)) in (0..).zip(self.ids.iter().zip(self.labels.iter().flatten())) {
            match untrained.last_mut() {
                _ if label == id => {}
                _ if label != IGNORED_LABEL => {
                    return Err(format!(
                        "label {at} is {label} for the token id {id}: a label must be its token's \
                         id or {IGNORED_LABEL}, and not shifted"
                    ));
                }
                Some(run) if run.end == at => run.end += 1,
                _ => untrained.push(at..at + 1),
            }
        }
        Ok(Content::Ids { ids: &self.ids, untrained })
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
        fn a_line_is_read_as_the_standard_library_reads_its_words(line in "[0-9 \t,x.-]{0,17}") {
            let words = line.split([' ', '\t', ',']).filter(|word| !word.is_empty());
            let expected: Result<Vec<i64>, _> = words.map(str::parse).collect();
            let mut columns = Columns::default();
            let found = columns.read_line(line.as_bytes()).map(|()| columns.ids);
            prop_assert_eq!(found.ok(), expected.ok());
        }
    }
}
