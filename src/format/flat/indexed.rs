//! datatrove's `.ds`: bare ids, and beside them a `.ds.index` with the end of each document, as a
//! `u64` count of tokens. A `.ds.loss` has a byte for each token, which is 0 if it gets no loss.
//!
//! The last end is the number of tokens, so the two files state the width between them.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::ids::{CHECK_WIDTH, IdLayout, append_ids};
use crate::error::Result;
use crate::format::names::has_extension;
use crate::format::{DataFile, Extent, OpenError, StoredTokens};
use crate::record::error::{RecordError, bad};
use crate::storage::{Mapped, Object, Prefetched, Storage};

const END_BYTES: u64 = 8;

pub struct Indexed {
    ids: Arc<Object>,
    ends: Mapped,
    loss: Option<Arc<Object>>,
    width: u64,
}

/// The files beside a `.ds`.
pub struct Companions {
    pub index: PathBuf,
    /// The loss mask, which need not exist.
    pub loss: PathBuf,
}

/// `None` unless `path` is a `.ds` that has an index.
pub fn companions(storage: &Storage, path: &Path) -> Result<Option<Companions>> {
    let [index, loss] = ["index", "loss"].map(|ending| path.with_added_extension(ending));
    Ok((has_extension(path, &["ds"]) && storage.exists(&index)?)
        .then_some(Companions { index, loss }))
}

impl Indexed {
    /// `asked` is the width that `format` gives.
    pub fn open(file: &DataFile, asked: Option<u64>) -> Result<Self, OpenError> {
        let index = file.index.as_ref().expect("it was listed with its index");
        let ends = Mapped::open(index)?;
        let tokens =
            ends.read(|bytes| bytes.last_chunk().map_or(0, |it| u64::from_le_bytes(*it)))?;
        let fits = |width: &u64| tokens.checked_mul(*width) == Some(file.size());
        let width =
            [2, 4].into_iter().filter(|&it| asked.is_none_or(|asked| asked == it)).find(fits);
        let has_sound_loss = file.untrained.as_ref().is_none_or(|loss| loss.size() == tokens);
        let Some(width) =
            width.filter(|_| index.size().is_multiple_of(END_BYTES) && has_sound_loss)
        else {
            return Err(("not as long as its .index or its .loss says", CHECK_WIDTH).into());
        };
        Ok(Self { ids: file.object.clone(), ends, loss: file.untrained.clone(), width })
    }
}

impl StoredTokens for Indexed {
    fn name(&self) -> String {
        "datatrove".into()
    }

    fn documents(&self) -> u64 {
        self.ends.file.size() / END_BYTES
    }

    fn token_bytes(&self) -> u64 {
        self.width
    }

    fn prefetch(&self, _: &mut dyn Iterator<Item = u64>) -> Result<()> {
        Ok(())
    }

    fn extent(&self, document: u64) -> Result<Result<Extent, RecordError>> {
        let (first_token, end) = self.ends.read(|bytes| {
            let end_of = |document: u64| u64::from_le_bytes(bytes.as_chunks().0[document as usize]);
            (document.checked_sub(1).map_or(0, end_of), end_of(document))
        })?;
        let len = end.checked_sub(first_token).filter(|_| end <= self.ids.size() / self.width);
        match len.and_then(|len| i32::try_from(len).ok()) {
            Some(len) => Ok(Ok(Extent { first_token, len: len as u32 })),
            None => self.ends.file.check_path_unchanged().map(|()| {
                Err(bad!("the .index is inconsistent: it spans tokens {first_token} to {end}"))
            }),
        }
    }

    fn untrained_runs(&self, extent: Extent, runs: &mut Vec<Range<u32>>) -> Result<()> {
        let Some(loss) = &self.loss else { return Ok(()) };
        let (mut flags, mut start) = (vec![0; extent.len as usize], 0);
        loss.read_at(&mut flags, extent.first_token)?;
        for run in flags.chunk_by(|a, b| (*a == 0) == (*b == 0)) {
            let end = start + run.len() as u32;
            runs.extend((run[0] == 0).then_some(start..end));
            start = end;
        }
        Ok(())
    }

    fn prefetch_untrained(&self, document: u64) -> Prefetched {
        let Some(loss) = &self.loss else { return Prefetched::default() };
        let Ok(Ok(extent)) = self.extent(document) else { return Prefetched::default() };
        loss.prefetch(extent.first_token..extent.first_token + u64::from(extent.len))
    }

    fn prefetch_ids(&self, tokens: Range<u64>) -> Prefetched {
        self.ids.prefetch(tokens.start * self.width..tokens.end * self.width)
    }

    fn append_ids(&self, tokens: Range<u64>, out: &mut Vec<u32>) -> Result<()> {
        append_ids(&self.ids, IdLayout { start: 0, width: self.width }, tokens, out)
    }

    fn check_index_unchanged(&self) -> Result<()> {
        self.ends.check_reads()
    }

    /// Each read of ids has checked the file already.
    fn check_ids_unchanged(&self) -> Result<()> {
        Ok(())
    }
}
