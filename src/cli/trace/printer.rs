//! The documents that `trace` has found, as lines of text or of JSON.

use std::ops::Range;

use serde_json::{Value, json};

use crate::blocks::{Block, Corpus};
use crate::cli::columns::align;
use crate::cli::decoding::TextDecoder;
use crate::cli::origins::{LineCounting, Whereabouts, count_lines};
use crate::cli::output::print;
use crate::error::Result;
use crate::format::{LineAndColumn, RecordPlace};
use crate::storage::Prefetched;
use crate::stream::{Appearance, PlacedSegment};
use crate::text::printable;

const JSON_VERSION: u32 = 1;
const FIRST_TOKENS: u32 = 64;
const FIRST_CHARS: usize = 48;
/// So many documents wait to be printed together, since their files are read for that.
const MOST_WAITING: usize = 1 << 18;
const TITLES: [&str; 7] = ["step", "rank", "source", "id", "tokens", "record", "text"];

pub struct Printer<'a> {
    corpus: &'a Corpus,
    sources: Vec<String>,
    decoder: TextDecoder<'a>,
    is_json: bool,
    counting: LineCounting,
    /// Whether there is only one document, which is to be shown whole.
    wants_whole: bool,
    whole: Option<Vec<u32>>,
    waiting: Vec<TracedDocument>,
    printed: usize,
    lacks_lines: bool,
}

struct TracedDocument {
    /// The epoch, the step and the rank. A search of the data has none.
    when: Option<(u64, u64, u32)>,
    segments: Vec<PlacedSegment>,
    whereabouts: Whereabouts,
    length: u32,
    first_words: String,
    loss_weight: f64,
    carried: Vec<f64>,
}

impl<'a> Printer<'a> {
    pub fn new(
        corpus: &'a Corpus,
        decoder: TextDecoder<'a>,
        is_json: bool,
        counting: LineCounting,
        wants_whole: bool,
    ) -> Self {
        let (sources, (whole, waiting, printed, lacks_lines)) =
            (corpus.job.source_names(), Default::default());
        Self {
            corpus,
            sources,
            decoder,
            is_json,
            counting,
            wants_whole,
            whole,
            waiting,
            printed,
            lacks_lines,
        }
    }

    /// Starts to fetch what [`Self::add`] will read from a remote file.
    pub fn prefetch(&self, block: &Block, index: usize) -> Prefetched {
        block.prefetch(index, first_tokens(block, index))
    }

    pub fn add(&mut self, block: &Block, index: usize, seen: Option<Appearance>) -> Result<()> {
        let (length, mut ids) = (block.document_len(index), Vec::new());
        if self.wants_whole && self.whole.is_none() {
            block.append_ids(index, 0..length, self.whole.insert(Vec::new()))?;
        }
        block.append_ids(index, first_tokens(block, index), &mut ids)?;
        self.waiting.push(TracedDocument {
            when: seen.as_ref().map(|it| (it.epoch, it.step, it.rank)),
            segments: seen.map(|it| it.segments).unwrap_or_default(),
            whereabouts: Whereabouts::of(self.corpus, block, index)?,
            length,
            loss_weight: self.corpus.loss_weight(block, index),
            carried: block.values(index).carried.clone(),
            first_words: self
                .decoder
                .text_or_ids(&ids)
                .trim_start()
                .chars()
                .take(FIRST_CHARS)
                .collect(),
        });
        if self.waiting.len() >= MOST_WAITING { self.flush() } else { Ok(()) }
    }

    /// Returns the number of lines of documents.
    pub fn finish(mut self) -> Result<usize> {
        self.flush()?;
        if let Some(ids) = self.whole.filter(|_| !self.is_json) {
            let text = self.decoder.text_or_ids(&ids);
            print(&format!("\n{}\n", Vec::from_iter(text.split('\n').map(printable)).join("\n")))?;
        }
        if self.lacks_lines {
            eprintln!(
                "batchring: warning: some records are given by their first byte, as it would take \
                 long to count the lines before them. Add --lines for that"
            );
        }
        Ok(self.printed)
    }

    fn flush(&mut self) -> Result<()> {
        let mut documents = std::mem::take(&mut self.waiting);
        let all_whereabouts = documents.iter_mut().map(|it| &mut it.whereabouts);
        self.lacks_lines |= !count_lines(self.corpus, all_whereabouts, self.counting)?;
        let text: String = match self.is_json {
            true => documents.iter().map(|it| format!("{}\n", self.object(it))).collect(),
            false => {
                let titles =
                    (self.printed == 0 && !documents.is_empty()).then(|| TITLES.map(String::from));
                let rows = titles.into_iter().chain(documents.iter().map(|it| self.cells(it)));
                align(&Vec::from_iter(rows), TITLES.len())
                    .into_iter()
                    .map(|line| line + "\n")
                    .collect()
            }
        };
        self.printed += documents.len();
        print(&text)
    }

    fn cells(&self, document: &TracedDocument) -> [String; 7] {
        let TracedDocument {
            when,
            whereabouts: Whereabouts { id, source, origin, .. },
            length,
            ..
        } = document;
        let [step, rank] =
            when.map_or(["-".into(), "-".into()], |it| [it.1.to_string(), it.2.to_string()]);
        let tokens = match document.tokens() {
            tokens if tokens == u64::from(*length) => length.to_string(),
            tokens => format!("{tokens}/{length}"),
        };
        let [source, origin, words] =
            [&self.sources[*source], &origin.to_string(), &document.first_words]
                .map(|it| printable(it));
        [step, rank, source, id.to_string(), tokens, origin, words]
    }

    fn object(&self, document: &TracedDocument) -> Value {
        let Whereabouts { id, source, origin, .. } = &document.whereabouts;
        // Many readers of JSON would round an id that is a number.
        let mut object = json!({
            "version": JSON_VERSION, "id": id.to_string(), "source": self.sources[*source],
            "file": origin.path.to_string_lossy(), "tokens": document.tokens(),
            "document_tokens": document.length, "first_words": document.first_words,
        });
        let mut set = |key: &str, value: Value| object[key] = value;
        match origin.place {
            RecordPlace::Whole => {}
            RecordPlace::Line(line) => set("line", line.into()),
            RecordPlace::Column(LineAndColumn { line, column }) => {
                set("line", line.into());
                set("column", column.into());
            }
            RecordPlace::Byte(byte) => set("byte", byte.into()),
            RecordPlace::Row(row) => set("row", row.into()),
            RecordPlace::Token(token) => set("token", token.into()),
            RecordPlace::Document(number) => set("document", number.into()),
        }
        if let Some((epoch, step, rank)) = document.when {
            set("epoch", epoch.into());
            set("step", step.into());
            set("rank", rank.into());
            set("segments", json!(document.segments));
        }
        let job = &self.corpus.job;
        if job.is_weighted() {
            set("loss_weight", document.loss_weight.into());
        }
        if !document.carried.is_empty() {
            set("carry", job.carry.iter().cloned().zip(document.carried.iter().copied()).collect());
        }
        if let Some(ids) = &self.whole {
            set("text", self.decoder.text(ids).into());
            set("input_ids", json!(ids));
        }
        object
    }
}

impl TracedDocument {
    /// The tokens that its rank got of it in its step, or else all.
    fn tokens(&self) -> u64 {
        let delivered = self.segments.iter().map(|it| u64::from(it.tokens)).sum();
        if self.when.is_some() { delivered } else { self.length.into() }
    }
}

/// Conversations often begin alike, so theirs are those of the first answer.
fn first_tokens(block: &Block, index: usize) -> Range<u32> {
    let length = block.document_len(index);
    let start =
        block.first_target(index).map(u32::from).filter(|&it| it > 1 && it < length).unwrap_or(0);
    start..length.min(start.saturating_add(FIRST_TOKENS))
}
