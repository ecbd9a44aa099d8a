//! One shard's files. They only grow, so a checkpoint is their sizes and a block number in the input.

use std::fs::{File, TryLockError};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::disk::{cannot_write, read_json, replace_json};
use super::lines::LineCounter;
use crate::blocks::{Block, Source};
use crate::error::{Result, fail};
use crate::format::megatron::origins::{self, OriginEntry};
use crate::format::megatron::{self, TokenType, untrained};
use crate::ledger::Counts;

/// Most blocks have more bytes of tokens than this, so those go to the file without a copy.
const BUFFER_BYTES: usize = 64 << 10;

/// A stored document is copied in pieces, as it may be larger than memory.
const PIECE_TOKENS: u32 = 1 << 20;

/// What a shard has safely on disk.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The block number of the first block that is not written, if any is left.
    #[serde(rename = "next_place")]
    pub next_block_number: Option<u64>,
    pub source_bytes: u64,
    pub counts: Counts,
    untrained_runs: u64,
    /// A shard that 0.2 began has none, and gets no `.origins`.
    #[serde(default)]
    lines: Option<LineCounter>,
    /// Whether the `.idx` is written too.
    pub is_done: bool,
}

impl Checkpoint {
    pub fn at(start: Option<u64>) -> Self {
        Self { next_block_number: start, lines: Some(LineCounter::default()), ..Self::default() }
    }
}

/// The path that a shard's files have in common.
pub struct PartFiles(pub PathBuf);

impl PartFiles {
    /// Keeps a second process off the shard, on the file systems that have locks.
    pub fn lock(&self) -> Result<File> {
        let path = self.0.with_extension("lock");
        let file = File::create(&path).map_err(cannot_write(&path))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            fail!(System, "another process is writing {}: wait for it to end", self.0.display());
        }
        Ok(file)
    }

    pub fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        read_json(&self.0.with_extension("json"))
    }

    /// The files that belong in the finished folder. Megatron cannot open an empty pair, so one
    /// is kept only if it `stands_for_all`.
    pub fn results(&self, done: &Checkpoint, stands_for_all: bool) -> Vec<PathBuf> {
        let has_documents = done.counts.documents > 0 || stands_for_all;
        let kinds = [
            ("bin", has_documents),
            ("idx", has_documents),
            (untrained::EXTENSION, done.untrained_runs > 0),
            (origins::EXTENSION, has_documents && done.lines.is_some()),
        ];
        let kept = kinds.into_iter().filter(|&(_, is_kept)| is_kept);
        kept.map(|(extension, _)| self.0.with_extension(extension)).collect()
    }
}

/// A file that is appended to.
struct Log {
    path: PathBuf,
    file: BufWriter<File>,
}

impl Log {
    /// Cuts off whatever was written after the checkpoint, when the file had `bytes`.
    fn open(path: PathBuf, bytes: u64) -> Result<Self> {
        let open = || {
            let mut file = File::options().write(true).create(true).truncate(false).open(&path)?;
            if file.metadata()?.len() < bytes {
                return Err(io::Error::other(
                    "it has lost what was saved; remove the output folder",
                ));
            }
            file.set_len(bytes)?;
            file.seek(SeekFrom::End(0))?;
            Ok(BufWriter::with_capacity(BUFFER_BYTES, file))
        };
        let file = open().map_err(cannot_write(&path))?;
        Ok(Self { path, file })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(cannot_write(&self.path))
    }
}

pub struct PartWriter<'a> {
    files: &'a PartFiles,
    token_type: TokenType,
    tokens: Log,
    /// Each document's length, from which the `.idx` is made at the end.
    lengths: Log,
    untrained: Log,
    origins: Log,
    /// What has been appended, which is a checkpoint once it is flushed and saved.
    pub written: Checkpoint,
    ids: Vec<u32>,
    encoded: Vec<u8>,
}

impl<'a> PartWriter<'a> {
    pub fn open(files: &'a PartFiles, token_type: TokenType, written: Checkpoint) -> Result<Self> {
        let open = |extension, bytes| Log::open(files.0.with_extension(extension), bytes);
        let Checkpoint { counts, untrained_runs: runs, lines, .. } = written;
        Ok(Self {
            tokens: open("bin", counts.tokens * token_type.bytes())?,
            lengths: open("lengths", counts.documents * size_of::<u32>() as u64)?,
            untrained: open(untrained::EXTENSION, untrained::file_bytes(runs))?,
            origins: open(
                origins::EXTENSION,
                lines.map_or(0, |_| origins::file_bytes(counts.documents)),
            )?,
            ids: Vec::new(),
            encoded: Vec::new(),
            files,
            token_type,
            written,
        })
    }

    /// The size of the `.bin`.
    pub fn bytes(&self) -> u64 {
        self.written.counts.tokens * self.token_type.bytes()
    }

    pub fn append(&mut self, block: &Block, source: &Source) -> Result<()> {
        let all = 0..block.document_count();
        let taken = Vec::from_iter(all.clone().filter(|&index| !block.is_excluded(index)));
        self.written.counts.excluded_documents += (all.len() - taken.len()) as u64;
        if let Some(&index) = taken.iter().find(|&&it| !block.values(it).turn_weights.is_empty()) {
            let cause = "an answer has a weight, which prepared data cannot hold: train on the raw \
                         files, or add a key such as \"weight\" to ignore_fields";
            return Err(source.error_at(block.locator(index), cause));
        }
        self.append_tokens(block, &taken)?;
        for index in taken {
            let len = block.document_len(index);
            self.lengths.write(&len.to_le_bytes())?;
            for run in block.untrained(index, 0) {
                if self.written.untrained_runs == 0 {
                    self.untrained.write(untrained::HEADER)?;
                }
                self.untrained.write(&untrained::encode(self.written.counts.tokens, run))?;
                self.written.untrained_runs += 1;
            }
            self.append_origin(block, index, source)?;
            self.written.counts += Counts { documents: 1, tokens: len.into(), ..Counts::default() };
        }
        self.written.counts += Counts::of_records(&block.ledger);
        self.written.source_bytes += block.source_bytes;
        self.written.lines.iter_mut().for_each(|lines| lines.pass(block));
        Ok(())
    }

    fn append_origin(&mut self, block: &Block, index: usize, source: &Source) -> Result<()> {
        let Some(lines) = &mut self.written.lines else { return Ok(()) };
        if self.written.counts.documents == 0 {
            self.origins.write(origins::HEADER)?;
        }
        let id = block.document_id(index).expect("the job names its documents");
        let (file, place) = (block.locator(index).file, lines.place(source, block, index));
        self.origins.write(&OriginEntry { id, file, place }.encode())
    }

    /// This one thread writes what all the workers make, so it converts tokens only where it must.
    fn append_tokens(&mut self, block: &Block, documents: &[usize]) -> Result<()> {
        const { assert!(cfg!(target_endian = "little")) };
        match (self.token_type, block.narrow_ids(), block.wide_ids()) {
            _ if documents.len() < block.document_count() => {}
            (TokenType::U16, Some(ids), _) => return self.tokens.write(bytemuck::cast_slice(ids)),
            (TokenType::I32, _, Some(ids)) => return self.tokens.write(bytemuck::cast_slice(ids)),
            _ => {}
        }
        for &index in documents {
            let len = block.document_len(index);
            for start in (0..len).step_by(PIECE_TOKENS as usize) {
                self.ids.clear();
                block.append_ids(index, start..len.min(start + PIECE_TOKENS), &mut self.ids)?;
                self.token_type.narrow(&self.ids, &mut self.encoded);
                self.tokens.write(&self.encoded)?;
            }
        }
        Ok(())
    }

    /// Hands all that is written to the system, ready for a [`Saver`].
    pub fn flush(&mut self) -> Result<Checkpoint> {
        for log in [&mut self.tokens, &mut self.lengths, &mut self.untrained, &mut self.origins] {
            log.file.flush().map_err(cannot_write(&log.path))?;
        }
        Ok(self.written)
    }

    pub fn saver(&self) -> Result<Saver<'a>> {
        let share = |log: &Log| {
            Ok((log.path.clone(), log.file.get_ref().try_clone().map_err(cannot_write(&log.path))?))
        };
        let logs = [&self.tokens, &self.lengths, &self.untrained, &self.origins];
        let logs = logs.into_iter().map(share).collect::<Result<_>>()?;
        Ok(Saver { files: self.files, logs })
    }

    /// Writes the `.idx`, and marks the shard as done.
    pub fn finish(mut self) -> Result<Counts> {
        let (written, saver) = (self.flush()?, self.saver()?);
        // The tokens are saved first, so that none are lost if the index fills the disk.
        saver.save(&written)?;
        let path = self.files.0.with_extension("idx");
        let write = || {
            let lengths = || {
                let mut file =
                    BufReader::with_capacity(BUFFER_BYTES, File::open(&self.lengths.path)?);
                Ok((0..written.counts.documents).map(move |_| {
                    let mut len = [0; 4];
                    file.read_exact(&mut len).map(|()| u32::from_le_bytes(len))
                }))
            };
            let mut out = BufWriter::with_capacity(BUFFER_BYTES, File::create(&path)?);
            megatron::write_index(&mut out, self.token_type, written.counts.documents, lengths)?;
            out.into_inner()?.sync_data()
        };
        write().map_err(cannot_write(&path))?;
        saver.save(&Checkpoint { is_done: true, ..written })?;
        Ok(written.counts)
    }
}

/// Saves checkpoints, from any thread.
pub struct Saver<'a> {
    files: &'a PartFiles,
    logs: Vec<(PathBuf, File)>,
}

impl Saver<'_> {
    pub fn save(&self, checkpoint: &Checkpoint) -> Result<()> {
        for (path, file) in &self.logs {
            file.sync_data().map_err(cannot_write(path))?;
        }
        let [path, draft] = ["json", "draft"].map(|ending| self.files.0.with_extension(ending));
        replace_json(&path, &draft, checkpoint)
    }
}
