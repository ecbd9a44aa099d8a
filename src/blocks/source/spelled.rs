//! Whether texts that spell messages are conversations, or pages that happen to be such JSON.

use std::ops::ControlFlow;

use super::{Locator, Source};
use crate::error::Result;
use crate::frozen::RECORDS_SEARCHED;
use crate::job::Format;
use crate::record::Content;
use crate::record::forms::spells_messages;

/// This many such texts together are no chance.
const MANY: usize = 8;
/// In a file of this size, it takes little to go to any record.
const SMALL_FILE_BYTES: u64 = 4 << 20;

impl Source {
    /// Judges a block of which `spelled` of `all` texts spell messages, from the one at `first` on.
    pub fn spells_conversations(&self, first: Locator, spelled: usize, all: usize) -> Result<bool> {
        let file = first.file as usize;
        if spelled < all.div_ceil(2) || !self.has_default_key(file) {
            return Ok(false);
        }
        // A block of a small source, or of long texts, has too few to tell. So others are read.
        let is_small = self.listing.files[file].size() <= SMALL_FILE_BYTES;
        if spelled >= MANY || (is_small && self.spelled_from(first)? == Some(MANY)) {
            return Ok(true);
        }
        let from_start = |file: usize| self.spelled_from(Locator::start_of(file));
        match from_start(file)? {
            // Where each record has a file, the other files tell.
            Some(1) => self
                .files_with_records(MANY)
                .into_iter()
                .try_fold(true, |so_far, other| Ok(so_far && from_start(other)?.is_some())),
            found => Ok(found > Some(1)),
        }
    }

    /// The number of a file's texts from `start` on, up to `MANY`, unless one of them spells no messages.
    fn spelled_from(&self, start: Locator) -> Result<Option<usize>> {
        let (mut count, mut searched) = (Some(0), 0);
        self.read_from(start, |_, record| {
            if let Ok(Content::Text(text)) = record.map(|it| it.content) {
                count = count.filter(|_| spells_messages(text)).map(|it| it + 1);
            }
            searched += 1;
            match count.is_some_and(|it| it < MANY) && searched < RECORDS_SEARCHED {
                true => ControlFlow::Continue(()),
                false => ControlFlow::Break(()),
            }
        })?;
        Ok(count)
    }

    /// Whether a file's texts come from a field that no setting has named.
    fn has_default_key(&self, file: usize) -> bool {
        let (rules, format) = (self.rules(file), self.listing.files[file].format);
        rules.may_hold_examples()
            && !rules.ignored.beside_text
            && rules.steps.template.is_none()
            && ![Format::Text, Format::Lines, Format::Paragraphs].contains(&format)
    }
}
