//! Files that would be taken for what they are not, as their first records show.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use super::opening::evenly_spaced;
use super::{Locator, Source};
use crate::catalog::{ending, same_data};
use crate::error::{Result, fail};
use crate::format::{Entry, flat, names};
use crate::job::Format;
use crate::record::Content;
use crate::record::parser::Parser;
use crate::record::rules::Syntax;
use crate::text::{digest, excerpt};
use crate::tokenize::Tokenizer;

/// Each check reads the start of at most this many of the opened files.
const LOCAL_FILES: usize = 32;
const REMOTE_FILES: usize = 4;
const TEXT_BYTES: u64 = 1 << 20;
/// A flat file may hold books, but hardly one of a million tokens.
const FLAT_TOKENS: usize = 1 << 20;
const RECORDS_COMPARED: usize = 8;
/// What sets documents apart in many published text files, whichever tokenizer reads them.
const USUAL_SEPARATOR: &str = "<|endoftext|>";

impl Source {
    pub fn refuse_mistaken_files(&self, tokenizer: &Tokenizer) -> Result<()> {
        self.refuse_flat_without_eos(tokenizer)?;
        self.refuse_separated_text(tokenizer)?;
        self.refuse_converted_copies()
    }

    /// Without its EOS, a flat file is one document, in which everything attends to everything.
    fn refuse_flat_without_eos(&self, tokenizer: &Tokenizer) -> Result<()> {
        let endings = tokenizer.endings();
        let Some(eos) = endings.eos.filter(|_| !endings.is_named) else { return Ok(()) };
        let (mut lacking, mut has_any) = (None, false);
        for file in self.some_opened(|_, syntax| syntax == Syntax::Flat) {
            let is_llm_c = self.layouts.known(file).is_some_and(|it| it.name() == flat::LLM_C);
            let cuts = |&id: &i64| {
                id == i64::from(eos) || (is_llm_c && id == i64::from(flat::LLAMA3_BEGIN_OF_TEXT))
            };
            let (mut tokens, mut has_it) = (0, false);
            self.chunks_from(Locator::start_of(file), |chunk| {
                for (_, entry) in &chunk.entries {
                    if let Entry::Ids(columns) = entry {
                        tokens += columns.ids.len();
                        has_it = has_it || columns.ids.iter().any(cuts);
                    }
                }
                stop_if(has_it || tokens >= FLAT_TOKENS)
            })?;
            has_any |= has_it;
            // A short file, such as the last of many, may lie within one document.
            if !has_it && tokens >= FLAT_TOKENS {
                (lacking, has_any) = (Some((file, tokens)), false);
                break;
            }
            lacking = lacking.or((!has_it && tokens > 0).then_some((file, tokens)));
        }
        if let Some((file, tokens)) = lacking.filter(|_| !has_any) {
            fail!(
                Settings,
                "the first {tokens} tokens of {} do not have the tokenizer's EOS, {eos}, so its \
                 documents cannot be told apart: set eos to the id that ends them, or to {eos} if \
                 they are that long",
                self.listing.files[file].path.display()
            );
        }
        Ok(())
    }

    fn refuse_separated_text(&self, tokenizer: &Tokenizer) -> Result<()> {
        let eos = tokenizer.endings().eos.map(|eos| tokenizer.decode(&[eos])).unwrap_or_default();
        // An EOS that is a line break or a word is in every text.
        let marks = [&*eos, USUAL_SEPARATOR].into_iter().filter(|it| it.starts_with(['<', '[']));
        let is_guessed = |file: usize, syntax| {
            syntax == Syntax::Whole && self.listing.files[file].format == Format::Auto
        };
        let mut read = 0;
        for at in self.some_opened(is_guessed) {
            let (file, mut bytes) = (&self.listing.files[at], Vec::new());
            if file.size() > TEXT_BYTES && names::uncompressed(&file.path) == file.path {
                bytes.resize(TEXT_BYTES as usize, 0);
                file.read_at(&mut bytes, 0)?;
            } else if read < LOCAL_FILES as u64 * TEXT_BYTES {
                self.chunks_from(Locator::start_of(at), |chunk| {
                    bytes.extend(&chunk.bytes[..chunk.bytes.len().min(TEXT_BYTES as usize)]);
                    read += chunk.bytes.len() as u64;
                    ControlFlow::Break(())
                })?;
            }
            let text = String::from_utf8_lossy(&bytes);
            if let Some(mark) = marks.clone().find(|mark| is_separated(&text, mark)) {
                fail!(
                    Data,
                    "{} has documents that {} sets apart, and would be read as one: save them as \
                     JSON Lines, or set format to \"lines\" if each is a line, or to \"text\" if the \
                     file is one document",
                    file.path.display(),
                    excerpt(mark)
                );
            }
        }
        Ok(())
    }

    /// A copy in another format may have any name and folder, but starts with the same records.
    fn refuse_converted_copies(&self) -> Result<()> {
        let files = self.some_opened(|_, syntax| syntax != Syntax::Whole);
        let ending_of = |file: usize| ending(&self.listing.files[file].path);
        if !self.listing.may_have_copies
            || files.iter().all(|&it| ending_of(it) == ending_of(files[0]))
        {
            return Ok(());
        }
        // The copy of a source's first file is most likely the first of its own format.
        let mut endings = BTreeSet::new();
        let firsts =
            self.layouts.opened.iter().copied().filter(|&it| endings.insert(ending_of(it)));
        let firsts = firsts.filter(|&it| self.syntax_of(it).is_some_and(|it| it != Syntax::Whole));
        let (mut seen, mut parser) = (BTreeMap::new(), Parser::default());
        for file in BTreeSet::from_iter(firsts.take(LOCAL_FILES).chain(files)) {
            let (mut records, mut left) = (Vec::new(), RECORDS_COMPARED);
            self.chunks_from(Locator::start_of(file), |chunk| {
                for (_, entry) in chunk.entries.iter().take(left) {
                    let record = chunk.parse(entry, &mut parser, self.rules(file));
                    let content = record.map(|record| record.content);
                    records.extend(content.ok().as_ref().and_then(summary));
                    left -= 1;
                }
                stop_if(left == 0 || matches!(chunk.entries.last(), Some((_, Entry::TooLong))))
            })?;
            // Files of different data may well share one record, such as a greeting.
            if BTreeSet::from_iter(&records).len() > 1 {
                let other = *seen.entry(records).or_insert(file);
                if ending_of(other) != ending_of(file) {
                    let [other, file] = [other, file].map(|at| &self.listing.files[at].path);
                    return Err(same_data(other, file));
                }
            }
        }
        Ok(())
    }

    fn syntax_of(&self, file: usize) -> Option<Syntax> {
        Some(self.layouts.known(file)?.records()?.syntax())
    }

    fn some_opened(&self, is_wanted: impl Fn(usize, Syntax) -> bool) -> Vec<usize> {
        let is_wanted = |&at: &usize| self.syntax_of(at).is_some_and(|it| is_wanted(at, it));
        let files: Vec<_> = self.layouts.opened_to_train_on().filter(is_wanted).collect();
        let most = if self.is_remote() { REMOTE_FILES } else { LOCAL_FILES };
        evenly_spaced(files.len(), most.min(files.len())).map(|at| files[at]).collect()
    }
}

/// What a record is compared by.
fn summary(content: &Content) -> Option<String> {
    match content {
        Content::Text(text) => Some(digest([text])),
        Content::Ids(ids) => Some(digest([bytemuck::cast_slice::<_, u8>(ids.ids)])),
        Content::Example(example) => Some(digest([format!("{example:?}")])),
        Content::Blank => None,
    }
}

/// Whether `mark` starts or ends a line, with text before and after it.
fn is_separated(text: &str, mark: &str) -> bool {
    let inner = text.trim().trim_start_matches(mark).trim_end_matches(mark);
    inner.lines().map(str::trim).any(|line| line.starts_with(mark) || line.ends_with(mark))
}

fn stop_if(is_done: bool) -> ControlFlow<()> {
    if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}
