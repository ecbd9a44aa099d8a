//! Files whose items are read when they are asked for.

mod index;
mod long_records;

use std::ops::{ControlFlow, Range};
use std::sync::Mutex;

use crate::blocks::Source;
use crate::error::{Result, fail};
use crate::record::Content;
use crate::record::error::RecordError;
use crate::text::digest;
pub use index::{ItemIndex, ItemIndexBuilder};
pub use long_records::LongRecords;

/// How records become items.
pub trait Itemize {
    /// Puts a record's ids into the empty `ids`, or says why the record is bad.
    fn read_ids(&self, content: Content, ids: &mut Vec<u32>) -> Result<(), RecordError>;

    /// The number of items that a record of `len` ids gives.
    fn count(&self, len: u32) -> u64;
}

pub struct LazyFiles {
    pub source: Source,
    /// The record read last, which is kept because a long one gives many items in a row.
    last: Mutex<LastRecord>,
}

#[derive(Default)]
struct LastRecord {
    ids: Vec<u32>,
    items: Range<u64>,
}

impl LazyFiles {
    pub fn new(source: Source) -> Result<Self> {
        if !source.can_seek() {
            fail!(
                Data,
                "{} is compressed, is UTF-16 or has no line feeds, so it cannot be read in parts: \
                 save it as plain UTF-8 with line feeds, or read it with batchring.Loader",
                source.name()
            );
        }
        Ok(Self { source, last: Mutex::default() })
    }

    /// A digest that changes when a file is added, removed or written to.
    pub fn stamp(&self) -> String {
        let files = self.source.listing.files.iter();
        digest(files.map(|file| format!("{:?}", (&file.path, file.size(), file.version.time()))))
    }

    /// Calls `visit` for each of the `wanted` items, in file order, with the item's position in
    /// `wanted`, its record's ids, and its number among that record's items.
    pub fn visit(
        &self,
        rules: &impl Itemize,
        index: ItemIndex,
        wanted: &[u64],
        mut visit: impl FnMut(usize, &[u32], u64),
    ) -> Result<()> {
        let mut pending: Vec<_> = wanted.iter().copied().zip(0..).collect();
        pending.sort_unstable_by(|a, b| b.cmp(a));
        // The lock is only tried, because a forked child may have inherited it from a thread that it lacks.
        let (mut kept, mut own) = (self.last.try_lock().ok(), LastRecord::default());
        let record = kept.as_deref_mut().unwrap_or(&mut own);
        let mut serve = |record: &LastRecord| {
            while let Some((item, at)) = pending.pop_if(|next| record.items.contains(&next.0)) {
                visit(at, &record.ids, item - record.items.start);
            }
            pending.last().map(|&(item, _)| item)
        };

        let mut next = serve(record);
        while let Some(sought) = next {
            let (locator, first_item) = index.before(sought);
            record.items = first_item..first_item;
            self.source.read_from(locator, |_, found| {
                record.ids.clear();
                // A record that fails here was skipped when the index was built.
                let read = found.and_then(|found| rules.read_ids(found.content, &mut record.ids));
                let count = read.map_or(0, |()| rules.count(record.ids.len() as u32));
                record.items = record.items.end..record.items.end + count;
                next = serve(record);
                match next {
                    Some(item) if index.before(item).1 <= record.items.end => {
                        ControlFlow::Continue(())
                    }
                    _ => ControlFlow::Break(()),
                }
            })?;
            if next == Some(sought) {
                let name = self.source.name();
                fail!(Data, "{name} has changed since the dataset was built: build it again");
            }
        }
        Ok(())
    }
}
