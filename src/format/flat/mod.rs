//! Files of little-endian token ids, one after another.
//!
//! | Writer | Before the ids | Documents |
//! |---|---|---|
//! | nanoGPT, OLMo | nothing, so `format` must give the width | end with EOS |
//! | NumPy | its header, with the width | end with EOS |
//! | llm.c | 256 `i32`: a magic number, a version, the count of ids | start with a token |
//! | datatrove | nothing | are listed in an index: see `indexed` |

mod cuts;
mod ids;
mod indexed;

use std::sync::{Arc, OnceLock};

use super::names::has_extension;
use super::refusal::Verdict;
use super::{
    Chunk, DataFile, Decoder, Endings, Entry, Family, Guess, Layout, OpenError, Probe, Records,
    Slicing,
};
use crate::error::Result;
use crate::frozen::{BLOCK_BYTES, HEAD_BYTES};
use crate::job::Format;
use crate::record::ids::Columns;
use crate::record::rules::Syntax;
use crate::storage::Object;
use cuts::Separator;
use ids::{CHECK_WIDTH, IdLayout, append_ids};
pub use indexed::{Companions, companions};

pub const EXTENSIONS: &[&str] = &["bin", "npy", "ds"];

pub const LLM_C: &str = "llm.c";
const LLM_C_HEADER_BYTES: u64 = 1024;
const GPT2_END_OF_TEXT: u32 = 50256;
pub const LLAMA3_BEGIN_OF_TEXT: u32 = 128_000;

pub(super) const FAMILY: Family = Family { extensions: &["npy"], guess, open };

fn guess(file: &DataFile) -> Option<Guess> {
    match file.format.token_bytes() {
        Some(_) if file.index.is_none() => Some(Guess::Blocks(file.size().div_ceil(BLOCK_BYTES))),
        _ => has_extension(&file.path, EXTENSIONS).then_some(Guess::Unknown),
    }
}

fn open(probe: &mut Probe) -> Result<Option<Layout>, OpenError> {
    let (file, asked) = (probe.file, probe.file.format.token_bytes());
    let is_named = file.format == Format::Auto && has_extension(&file.path, EXTENSIONS);
    let is_megatron = file.index.is_some() && !has_extension(&file.path, &["ds"]);
    if is_megatron || (asked.is_none() && !is_named) {
        return Ok(None);
    }
    if file.index.is_some() {
        return Ok(Some(Layout::Tokens(Box::new(indexed::Indexed::open(file, asked)?))));
    }
    let mut head = vec![0; file.size().min(HEAD_BYTES) as usize];
    file.read_at(&mut head, 0)?;
    let header = match (FlatHeader::of_llm_c(&head).or(FlatHeader::of_numpy(&head)?), asked) {
        (Some(header), Some(width)) if header.width != width => {
            return Err(
                ("a token file whose header gives another width", "leave format out").into()
            );
        }
        (Some(header), _) => header,
        (None, Some(width)) => FlatHeader::for_bare(&head, width)?,
        // Other formats are named `.bin` too, so the next family is asked.
        (None, None) if has_extension(&file.path, &["bin"]) => return Ok(None),
        (None, None) => return Err(NO_BARE_WIDTH.into()),
    };
    let bytes = file.size().saturating_sub(header.bytes);
    if bytes % header.width != 0 || header.tokens.is_some_and(|it| it != bytes / header.width) {
        return Err(("a token file that is cut off, or of another width", CHECK_WIDTH).into());
    }
    let (tokens, endings) = (bytes / header.width, probe.reading.endings.clone());
    Ok(Some(Layout::Records(Box::new(FlatFile {
        file: file.object.clone(),
        header,
        tokens,
        endings,
    }))))
}

const NO_BARE_WIDTH: Verdict = (
    "a flat token file that does not say how wide its ids are",
    "set format to \"uint16\" or \"uint32\"",
);
#[derive(Clone, Copy)]
struct FlatHeader {
    name: &'static str,
    bytes: u64,
    /// The bytes that each id takes.
    width: u64,
    tokens: Option<u64>,
}

impl FlatHeader {
    fn of_llm_c(head: &[u8]) -> Option<Self> {
        let words: Vec<_> =
            head.as_chunks().0.iter().take(3).map(|it| u32::from_le_bytes(*it)).collect();
        let (width, tokens) = match words[..] {
            [20_240_520, 1, tokens] => (2, tokens),
            [20_240_801, 7, tokens] => (4, tokens),
            _ => return None,
        };
        Some(Self { name: LLM_C, bytes: LLM_C_HEADER_BYTES, width, tokens: Some(tokens.into()) })
    }

    fn of_numpy(head: &[u8]) -> Result<Option<Self>, Verdict> {
        let Some(rest) = head.strip_prefix(b"\x93NUMPY") else { return Ok(None) };
        let read = || {
            let &[1, 0, low, high, ref rest @ ..] = rest else { return None };
            let text = str::from_utf8(rest.get(..u16::from_le_bytes([low, high]).into())?).ok()?;
            let width = match text.split_once("'descr': '")?.1.get(..4)? {
                "<u2'" => 2,
                "<u4'" | "<i4'" => 4,
                _ => return None,
            };
            let tokens = text.split_once("'shape': (")?.1.split_once(",)")?.0.parse().ok()?;
            Some(Self { name: "npy", bytes: 10 + text.len() as u64, width, tokens: Some(tokens) })
        };
        let what = "a NumPy array, but not one row of uint16, uint32 or int32";
        read().map(Some).ok_or((what, "save its ids as one, or convert it to Parquet"))
    }

    /// The header that a file without one implies. A wrong width would give plausible ids, so the
    /// width is checked here.
    fn for_bare(head: &[u8], width: u64) -> Result<Self, Verdict> {
        // No vocabulary has 2^20 ids, and in no text is every second id below 16.
        let words = head.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
        let looks_wide = words.clone().all(|word| word < 1 << 20);
        let is_telling = words.filter(|&word| word > 0).count() >= 64;
        match (width, looks_wide) {
            (2, true) if is_telling => {
                Err(("a file of ids of 32 bits", "set format to \"uint32\""))
            }
            (4, false) => {
                Err(("not a file of ids of 32 bits", "set format to \"uint16\", or leave it out"))
            }
            (2, _) => Ok(Self { name: "uint16", bytes: 0, width, tokens: None }),
            _ => Ok(Self { name: "uint32", bytes: 0, width, tokens: None }),
        }
    }
}

#[derive(Clone)]
struct FlatFile {
    file: Arc<Object>,
    header: FlatHeader,
    tokens: u64,
    endings: Arc<OnceLock<Endings>>,
}

impl FlatFile {
    fn separator(&self) -> Separator {
        let Endings { eos, is_named } = self.endings.get().copied().unwrap_or_default();
        let first = match (self.header.name, self.header.width) {
            (LLM_C, 2) => eos.unwrap_or(GPT2_END_OF_TEXT),
            (LLM_C, _) => eos.filter(|_| is_named).unwrap_or(LLAMA3_BEGIN_OF_TEXT),
            _ => return eos.map_or(Separator::None, |eos| Separator::Ends(eos.into())),
        };
        Separator::Starts(first.into())
    }

    fn block_tokens(&self) -> u64 {
        BLOCK_BYTES / self.header.width
    }
}

impl Records for FlatFile {
    fn name(&self) -> String {
        self.header.name.into()
    }

    fn syntax(&self) -> Syntax {
        Syntax::Flat
    }

    fn may_hold_examples(&self) -> bool {
        false
    }

    /// The header's bytes count too, so that the file's size alone gives the number. The last block
    /// may then be empty.
    fn blocks(&self) -> u64 {
        self.file.size().div_ceil(BLOCK_BYTES)
    }

    fn read_block(&self, index: u64, chunk: &mut Chunk) -> Result<()> {
        let block = index * self.block_tokens()..(index + 1) * self.block_tokens();
        let stored_bytes = BLOCK_BYTES.min(self.file.size() - index * BLOCK_BYTES);
        *chunk = Chunk { stored_bytes, syntax: Syntax::Flat, ..Chunk::default() };
        if block.start < self.tokens {
            let layout = IdLayout { start: self.header.bytes, width: self.header.width };
            let mut read = |tokens, out: &mut _| append_ids(&self.file, layout, tokens, out);
            let documents = cuts::documents(block, self.tokens, self.separator(), &mut read)?;
            let entry = |ids| Entry::Ids(Columns { ids, beside: Vec::new(), is_flat: true });
            chunk.entries.extend(documents.into_iter().map(|(first, ids)| (first, entry(ids))));
        }
        Ok(())
    }

    fn runs(&self) -> Vec<u64> {
        Vec::new()
    }

    fn open_run(&self, _: usize) -> Result<Box<dyn Decoder>> {
        unreachable!("it has no run")
    }

    fn open_slices(&self, _: &Slicing) -> Result<(u64, Box<dyn Decoder>)> {
        unreachable!("its name and its size always tell its blocks")
    }

    fn open_at(&self, token: u64) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(FlatDecoder { flat: self.clone(), next: token / self.block_tokens() }))
    }

    fn can_seek(&self) -> bool {
        true
    }
}

struct FlatDecoder {
    flat: FlatFile,
    next: u64,
}

impl Decoder for FlatDecoder {
    fn next_chunk(&mut self) -> Result<Chunk> {
        let mut chunk = Chunk::default();
        if self.next < self.flat.blocks() {
            self.flat.read_block(self.next, &mut chunk)?;
        }
        self.next += 1;
        Ok(Chunk { is_last: self.next >= self.flat.blocks(), ..chunk })
    }
}
