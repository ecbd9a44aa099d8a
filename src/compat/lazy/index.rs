//! A sparse index from the numbers of a dataset's items to the records that give them.
//!
//! A record gives any number of items. Only some records have an entry, and the others are found
//! by reading on from the entry before them. So the index is about 1% of the data, however short
//! the lines are.

use crate::blocks::Locator;
use crate::compat::reply::CompatReply;

/// A record that starts this far from the last entry gets one.
const STRIDE_BYTES: u64 = 2 << 10;

/// The entries, as three lists of one length. Python keeps the lists, so that pickling a dataset
/// needs no format.
#[derive(Clone, Copy)]
pub struct ItemIndex<'a> {
    pub files: &'a [i64],
    pub offsets: &'a [i64],
    pub first_items: &'a [i64],
}

impl ItemIndex<'_> {
    /// The last entry at or before `item`: where its record is, and that record's first item.
    pub fn before(&self, item: u64) -> (Locator, u64) {
        let at = self.entry_of(item);
        let locator = Locator { file: self.files[at] as u32, offset: self.offsets[at] as u64 };
        (locator, self.first_items[at] as u64)
    }

    /// The same place, and the offset of the next entry if its file has one.
    pub fn around(&self, item: u64) -> (Locator, Option<u64>) {
        let at = self.entry_of(item);
        let has_next = self.files.get(at + 1) == Some(&self.files[at]);
        (self.before(item).0, has_next.then(|| self.offsets[at + 1] as u64))
    }

    fn entry_of(&self, item: u64) -> usize {
        self.first_items.partition_point(|&first| first as u64 <= item) - 1
    }
}

#[derive(Default)]
pub struct ItemIndexBuilder {
    files: Vec<i64>,
    offsets: Vec<i64>,
    first_items: Vec<i64>,
    last_entry: Option<Locator>,
    pub item_count: u64,
}

impl ItemIndexBuilder {
    /// Must be called for every record in file order, with the number of items that the record
    /// gives.
    pub fn push(&mut self, record: Locator, items: u64) {
        let is_near =
            |last: Locator| last.file == record.file && record.offset - last.offset < STRIDE_BYTES;
        if items > 0 && !self.last_entry.is_some_and(is_near) {
            self.files.push(record.file.into());
            self.offsets.push(record.offset as i64);
            self.first_items.push(self.item_count as i64);
            self.last_entry = Some(record);
        }
        self.item_count += items;
    }

    pub fn add_to(self, reply: CompatReply) -> CompatReply {
        reply.with(self.files).with(self.offsets).with(self.first_items)
    }
}
