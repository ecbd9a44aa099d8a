//! What the records of one chunk have given, and its form in an entry.

use std::cell::RefCell;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::blocks::block::sum_and_bits;
use crate::blocks::effort::Effort;
use crate::blocks::encoder::{Encoded, FindingSink, WorkerBuffers, encode};
use crate::blocks::finding::Finding;
use crate::blocks::source::{BlockRequest, Locator, Side, Source};
use crate::cpu::vectorised;
use crate::error::{Result, error};
use crate::ledger::Stage;
use crate::storage::{CacheEntry, Claim};
use crate::tokenize::Tokenizer;

/// Ids are read with the lengths if documents have fewer bytes of them. To read one document at a time
/// would save next to nothing.
const SHORT_DOCUMENT_BYTES: u64 = 256;

/// A block's number and 0, or a slice and its part.
pub type ChunkName = (u64, u64);

pub struct KeptChunk {
    pub head: KeptHead,
    findings: Vec<u8>,
    ids: KeptIds,
}

#[derive(Serialize, Deserialize)]
pub struct KeptHead {
    pub name: ChunkName,
    /// Under `holdout`, a chunk is kept once for each side.
    pub is_validation: Option<bool>,
    pub continues: bool,
    pub source_bytes: u64,
    /// Its records' offsets lie within these.
    pub offsets: Range<u64>,
    pub documents: u64,
    is_wide: bool,
    findings_bytes: u64,
    ids_bytes: u64,
}

enum KeptIds {
    InMemory(Vec<u8>),
    /// They are read when a row needs them, so a machine reads only its own ranks' tokens.
    InEntry(Arc<CacheEntry>, u64),
}

#[derive(Serialize, Deserialize)]
pub struct KeptFinding {
    pub offset: u64,
    pub finding: Finding,
    /// For a document, the sum of its ids.
    pub sum: u32,
    /// For a table, what the row adds to the size of a slice's part.
    pub row_bytes: u32,
}

struct FindingKeeper<'a> {
    findings: Vec<KeptFinding>,
    source: &'a Source,
    /// Whether a record may stop a job. What it then says is left to the reading without a cache.
    has_stopped: bool,
}

impl FindingSink for FindingKeeper<'_> {
    fn take(&mut self, Locator { file, offset }: Locator, finding: Finding) -> ControlFlow<()> {
        self.has_stopped |= match &finding {
            Finding::Bad(cause, _) | Finding::NoChance(cause, ..) => {
                cause.stops_job || self.source.stops_in(file)
            }
            Finding::Stored { .. } | Finding::Failed(_) => true,
            Finding::Document { .. }
            | Finding::Sound { .. }
            | Finding::Blank(_)
            | Finding::LeftOut(..) => false,
        };
        self.findings.push(KeptFinding { offset, finding, sum: 0, row_bytes: 0 });
        if self.has_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl KeptChunk {
    /// Tokenizes a chunk of `file` that has been approached. Its own side comes first.
    pub fn make(
        (tokenizer, effort): (&Tokenizer, &Effort),
        source: &Source,
        (file, name, request): (u32, ChunkName, &BlockRequest),
        buffers: &mut WorkerBuffers,
    ) -> Result<Vec<Self>> {
        let own = source.reads_validation(file);
        let sides = [(Side::Own, own)].into_iter().chain(own.map(|it| (Side::Other, Some(!it))));
        let make = |(side, is_validation)| {
            let started = std::time::Instant::now();
            let keeper = FindingKeeper { findings: Vec::new(), source, has_stopped: false };
            encode(tokenizer, source, (request, side), buffers, keeper, |keeper, done, ids| {
                let Encoded { read, tokenizing } = done;
                if keeper.has_stopped {
                    return Err(error!(Data, "{} has a record that cannot be used", source.name()));
                }
                let mut chunk = Self::of(keeper.findings, ids, request);
                let head = &mut chunk.head;
                (head.name, head.is_validation) = (name, is_validation);
                (head.continues, head.source_bytes) = (read.continues, read.stored_bytes);
                effort.add(Stage::Tokenize, tokenizing);
                effort.add(Stage::Read, started.elapsed().saturating_sub(tokenizing));
                Ok(chunk)
            })
        };
        sides.map(make).collect()
    }

    fn of(mut kept: Vec<KeptFinding>, ids: &[u32], request: &BlockRequest) -> Self {
        // A record that is left out may have overtaken short texts.
        kept.sort_by_key(|it| it.offset);
        let (mut rest, mut documents, mut all_bits) = (ids, 0, 0);
        let (is_wide, ids) = vectorised(
            #[inline(always)]
            |_| {
                for KeptFinding { offset, finding, sum, row_bytes } in &mut kept {
                    match finding {
                        Finding::Document { len, .. } => {
                            let own = rest.split_off(..*len as usize).expect("it has its ids");
                            (*sum, all_bits) = sum_and_bits(own, all_bits);
                            documents += 1;
                        }
                        Finding::NoChance(..) => {}
                        _ => *row_bytes = request.row_bytes(*offset),
                    }
                }
                let narrow = |&id: &u32| (id as u16).to_le_bytes();
                match all_bits > u32::from(u16::MAX) {
                    true => (true, bytemuck::cast_slice(ids).to_vec()),
                    false => (false, Vec::from_iter(ids.iter().map(narrow)).into_flattened()),
                }
            },
        );
        let findings = kept.iter().try_fold(Vec::new(), |out, it| postcard::to_extend(it, out));
        let findings = findings.expect("findings are plain values");
        let ends = kept.first().zip(kept.last());
        let head = KeptHead {
            name: (0, 0),
            is_validation: None,
            continues: false,
            source_bytes: 0,
            offsets: ends.map_or(0..0, |(first, last)| first.offset..last.offset + 1),
            documents,
            is_wide,
            findings_bytes: findings.len() as u64,
            ids_bytes: ids.len() as u64,
        };
        Self { head, findings, ids: KeptIds::InMemory(ids) }
    }

    pub fn bytes(&self) -> u64 {
        self.head.findings_bytes + self.head.ids_bytes
    }

    pub fn findings(&self) -> impl Iterator<Item = Result<KeptFinding>> {
        let mut rest = &self.findings[..];
        std::iter::from_fn(move || {
            let taken = postcard::take_from_bytes(Some(rest).filter(|it| !it.is_empty())?);
            rest = taken.as_ref().map_or(&[], |it| it.1);
            Some(taken.map(|it| it.0).map_err(|cause| error!(System, "in the cache: {cause}")))
        })
    }

    /// Appends some of its documents' tokens. `None` if its entry can no longer be read.
    pub fn append_ids(&self, tokens: Range<u64>, out: &mut Vec<u32>) -> Option<()> {
        thread_local!(static READ: RefCell<Vec<u8>> = RefCell::default());
        let width = if self.head.is_wide { 4 } else { 2 };
        let (start, end) = (tokens.start as usize * width, tokens.end as usize * width);
        match &self.ids {
            KeptIds::InMemory(bytes) => self.widen(bytes.get(start..end)?, out),
            KeptIds::InEntry(entry, first) => READ.with_borrow_mut(|read| {
                read.resize(read.len().max(end - start), 0);
                let bytes = &mut read[..end - start];
                entry.read_at(bytes, first + start as u64).map(|()| self.widen(bytes, out))
            })?,
        }
        Some(())
    }

    fn widen(&self, bytes: &[u8], out: &mut Vec<u32>) {
        vectorised(
            #[inline(always)]
            |_| match self.head.is_wide {
                true => out.extend(bytes.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id))),
                false => out.extend(
                    bytes.as_chunks().0.iter().map(|&id| u32::from(u16::from_le_bytes(id))),
                ),
            },
        );
    }

    /// The entry that it reads its ids from, if any.
    pub fn entry(&self) -> Option<&CacheEntry> {
        if let KeptIds::InEntry(entry, _) = &self.ids { Some(entry) } else { None }
    }
}

/// Stores chunks that have just been made: their heads, then all findings, and then all ids.
pub fn store(chunks: &[KeptChunk], claim: Claim) {
    let heads = Vec::from_iter(chunks.iter().map(|chunk| &chunk.head));
    let heads = postcard::to_stdvec(&heads).expect("heads are plain values");
    let count = (heads.len() as u64).to_le_bytes();
    let findings = chunks.iter().map(|chunk| &chunk.findings[..]);
    let ids = chunks.iter().map(|chunk| match &chunk.ids {
        KeptIds::InMemory(bytes) => &bytes[..],
        KeptIds::InEntry(..) => unreachable!("it has just been made"),
    });
    claim.publish(&Vec::from_iter([&count[..], &heads].into_iter().chain(findings).chain(ids)));
}

/// The chunks of an entry that are wanted. `None` if it is damaged.
pub fn load(entry: CacheEntry, is_wanted: impl Fn(&KeptHead) -> bool) -> Option<Vec<KeptChunk>> {
    let start = size_of::<u64>() as u64;
    let mut findings_at =
        start.checked_add(u64::from_le_bytes(entry.read(0..start)?.try_into().ok()?))?;
    let heads: Vec<KeptHead> = postcard::from_bytes(&entry.read(start..findings_at)?).ok()?;
    let mut ids_at = findings_at + heads.iter().map(|head| head.findings_bytes).sum::<u64>();
    let (entry, mut wanted) = (Arc::new(entry), Vec::new());
    for head in heads {
        let starts = (findings_at, ids_at);
        (findings_at, ids_at) = (findings_at + head.findings_bytes, ids_at + head.ids_bytes);
        wanted.extend(is_wanted(&head).then_some((head, starts)));
    }
    let first = wanted.first().map_or(0, |(_, (start, _))| *start);
    let end = wanted.last().map_or(0, |(head, (start, _))| start + head.findings_bytes);
    let all_findings = entry.read(first..end)?;
    let chunk = |(head, (findings_at, ids_at)): (KeptHead, (u64, u64))| {
        let findings =
            &all_findings[(findings_at - first) as usize..][..head.findings_bytes as usize];
        let ids =
            match head.ids_bytes > head.documents * SHORT_DOCUMENT_BYTES && entry.may_stay_open() {
                true => KeptIds::InEntry(entry.clone(), ids_at),
                false => KeptIds::InMemory(entry.read(ids_at..ids_at + head.ids_bytes)?),
            };
        Some(KeptChunk { head, findings: findings.to_vec(), ids })
    };
    wanted.into_iter().map(chunk).collect()
}
