//! What each file turned out to be, and so how it divides into blocks and runs.

use std::sync::Arc;

use super::megatron::Indexed;
use super::parquet::Table;
use super::sniff::{Kind, sniff};
use crate::error::{Result, error, fail};
use crate::format::text::decode::{Compression, Encoding, Storage};
use crate::frozen::{BLOCK_BYTES, DOCUMENTS_A_BLOCK, USUAL_COMPRESSION};
use crate::job::Format;
use crate::record::parser::{Rules, Syntax};
use crate::storage::file::DataFile;

/// Files are opened this many at a time, because on a network the waiting is most of the cost.
const OPENING_THREADS: usize = 8;
const FILES_A_THREAD: usize = 16;

pub enum Layout {
    Text(Storage, Syntax),
    Parquet(Arc<Table>),
    Megatron(Box<Indexed>),
}

impl Layout {
    /// The layouts of all `files`, or the error of the first that has none.
    pub fn of_all(files: &[Arc<DataFile>], prefer_ids: bool) -> Result<Vec<Self>> {
        let layouts = open_each(files, |file| Self::of(file, prefer_ids))?;

        // A text that happens to hold only numbers must not pass for ids, nor ids for text.
        let guessed = |syntax| {
            let is_it =
                |at: &usize| matches!(layouts[*at], Self::Text(_, found) if found == syntax);
            (0..files.len()).filter(|&at| files[at].format == Format::Auto).find(is_it)
        };
        if let (Some(ids), Some(text)) = (guessed(Syntax::IdLines), guessed(Syntax::Whole))
            && (files[text].size > 0 || !prefer_ids)
        {
            fail!(
                Data,
                "{} looks like token ids and {} like text: set format to \"ids\" or \"text\"",
                files[ids].path.display(),
                files[text].path.display()
            );
        }
        Ok(layouts)
    }

    fn of(file: &Arc<DataFile>, prefer_ids: bool) -> Result<Self> {
        Ok(match sniff(file, prefer_ids)? {
            Kind::Text(storage, syntax) => Self::Text(storage, syntax),
            Kind::Parquet => Self::Parquet(Arc::new(Table::open(file, rules(file, prefer_ids))?)),
            Kind::Megatron => Self::Megatron(Box::new(Indexed::open(file)?)),
        })
    }

    pub fn rules<'a>(&self, file: &'a DataFile, prefer_ids: bool) -> Rules<'a> {
        match *self {
            Self::Text(Storage { encoding, .. }, syntax) => {
                Rules { syntax, was_utf16: encoding != Encoding::Utf8, ..rules(file, prefer_ids) }
            }
            _ => rules(file, prefer_ids),
        }
    }

    /// Whether it is lines that can be found from any offset.
    pub fn is_plain_lines(&self) -> bool {
        use Syntax::{IdLines, JsonLines, Lines};
        matches!(self, Self::Text(storage, JsonLines | IdLines | Lines) if storage.is_plain())
    }

    /// The number of its blocks that can be read alone. If there is none, it may have runs.
    pub fn blocks(&self, file: &DataFile) -> u64 {
        match self {
            _ if self.is_plain_lines() => file.size.div_ceil(BLOCK_BYTES),
            Self::Text(_, Syntax::Whole) => 1,
            Self::Text(storage, _) => {
                (storage.compression == Compression::None && file.size <= BLOCK_BYTES).into()
            }
            Self::Parquet(_) => 0,
            Self::Megatron(indexed) => indexed.documents().div_ceil(DOCUMENTS_A_BLOCK),
        }
    }

    /// About how many bytes each of those blocks decodes to.
    pub fn block_bytes(&self, file: &DataFile) -> u64 {
        match self {
            Self::Text(storage, Syntax::Whole) => decoded_bytes(file, storage),
            _ => BLOCK_BYTES,
        }
    }

    /// For each of its runs, about how many bytes it decodes to.
    pub fn runs(&self, file: &DataFile) -> Vec<u64> {
        match self {
            Self::Text(..) if self.is_plain_lines() || self.blocks(file) > 0 => Vec::new(),
            Self::Text(storage, _) => vec![decoded_bytes(file, storage)],
            Self::Parquet(table) => table.row_groups.iter().map(|group| group.bytes).collect(),
            Self::Megatron(_) => Vec::new(),
        }
    }

    /// Such as `jsonl` or `json, gzip, utf-16`. It goes into the fingerprint, so it never changes.
    pub fn name(&self) -> String {
        let (storage, syntax) = match self {
            Self::Text(storage, syntax) => (storage, syntax),
            Self::Parquet(_) => return "parquet".into(),
            Self::Megatron(_) => return "megatron".into(),
        };
        let syntax = match syntax {
            Syntax::JsonLines => "jsonl",
            Syntax::JsonArray | Syntax::JsonValues => "json",
            Syntax::IdLines => "ids",
            Syntax::Lines => "lines",
            Syntax::Paragraphs => "paragraphs",
            Syntax::Whole | Syntax::Value => "text",
        };
        let compression = match storage.compression {
            Compression::None => "",
            Compression::Gzip => ", gzip",
            Compression::Zstd => ", zstd",
        };
        [syntax, compression, if storage.encoding == Encoding::Utf8 { "" } else { ", utf-16" }]
            .concat()
    }
}

/// What `open` gives for each of `files`, in order, or the first error.
pub fn open_each<F: Sync, T: Send>(
    files: &[F],
    open: impl Fn(&F) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let open = &|files: &[F]| files.iter().map(&open).collect::<Result<Vec<_>>>();
    let mut shares = files.chunks(files.len().div_ceil(OPENING_THREADS).max(FILES_A_THREAD));
    let own = shares.next().unwrap_or_default();
    std::thread::scope(|scope| {
        let start = |share| std::thread::Builder::new().spawn_scoped(scope, move || open(share));
        let threads: Vec<_> = shares.map(start).collect();
        let mut opened = open(own)?;
        for thread in threads {
            let thread =
                thread.map_err(|cause| error!(System, "cannot start a thread: {cause}"))?;
            opened.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(opened)
    })
}

fn decoded_bytes(file: &DataFile, storage: &Storage) -> u64 {
    file.size * if storage.compression == Compression::None { 1 } else { USUAL_COMPRESSION }
}

fn rules(file: &DataFile, prefer_ids: bool) -> Rules<'_> {
    Rules {
        syntax: Syntax::Value,
        text_key: &file.text_key,
        example_keys: &file.example_keys,
        prefer_ids,
        text_only: false,
        was_utf16: false,
    }
}
