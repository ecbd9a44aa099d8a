//! Finding out what a source's files are: some at the start, and the rest when they are reached.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use crate::catalog::{Listing, Steering};
use crate::error::{Result, fail};
use crate::format::{self, Guess, Layout, OpenError, Reading, StoredTokens};
use crate::frozen::SAMPLED_FILES;
use crate::job::Format;
use crate::order::portion;
use crate::record::rules::Syntax;
use crate::storage::open_each;

const NAME_THE_FORMAT: &str = "set format to \"ids\" or \"text\"";

pub struct Layouts {
    listing: Arc<Listing>,
    steering: Arc<Steering>,
    pub reading: Reading,
    kept: Vec<OnceLock<Arc<Layout>>>,
    /// The files that were opened at the start, in order. Only these may shape the stream.
    pub opened: Vec<usize>,
    /// An opened file whose format was guessed from its content: as token ids, or as prose.
    pub guessed: Option<(usize, Syntax)>,
}

impl Layouts {
    pub fn new(listing: Arc<Listing>, steering: Arc<Steering>, reading: Reading) -> Self {
        let kept = listing.files.iter().map(|_| OnceLock::new()).collect();
        Self { listing, steering, reading, kept, opened: Vec::new(), guessed: None }
    }

    /// Opens these files now. The error is that of the first which cannot be read.
    pub fn open(&mut self, files: impl IntoIterator<Item = usize>) -> Result<()> {
        let (all, reading) = (&self.listing.files, &self.reading);
        let mut files: Vec<_> = files.into_iter().filter(|&at| self.known(at).is_none()).collect();
        files.sort_unstable();
        files.dedup();
        // An excluded file need not be readable, if its name tells its place in the order.
        let is_needed = |at: usize| {
            !self.steering.excludes_file(at as u32)
                || reading.in_version_1
                || format::guess(&all[at]) == Guess::Unknown
        };
        let open = |&at: &usize| match format::open(&all[at], reading) {
            Err(OpenError::Is { .. } | OpenError::Faulty(_)) if !is_needed(at) => Ok(None),
            layout => layout.map(Some).map_err(|it| it.at(&all[at].path)),
        };
        for (&at, layout) in files.iter().zip(open_each(&files, self.listing.is_remote, open)?) {
            let Some(layout) = layout else { continue };
            self.opened.push(at);
            let _ = self.kept[at].set(layout.into());
            let Some(syntax) = self.known(at).and_then(|it| self.guessed_syntax(at, it)) else {
                continue;
            };
            let (other, other_syntax) = *self.guessed.get_or_insert((at, syntax));
            if syntax != other_syntax {
                let [ids, text] = if syntax == Syntax::IdLines { [at, other] } else { [other, at] };
                let [ids, text] = [ids, text].map(|at| all[at].path.display());
                fail!(Data, "{ids} looks like token ids and {text} like text: {NAME_THE_FORMAT}");
            }
        }
        self.opened.sort_unstable();
        Ok(())
    }

    /// Opens a sample of the files, so that a job on the wrong kind of data fails at once, and those
    /// whose names leave open how they divide. If one extension proves wrong, every plain text file is opened.
    pub fn open_sample(&mut self, guesses: &[Guess]) -> Result<()> {
        let unknown = (0..guesses.len()).filter(|&at| guesses[at] == Guess::Unknown);
        self.open(self.sample().into_iter().chain(unknown))?;
        let misleads = |&at: &usize| match (guesses[at], self.known(at).and_then(Layout::records)) {
            (Guess::Blocks(blocks), Some(records)) => records.blocks() != blocks,
            _ => false,
        };
        if self.opened.iter().any(misleads) {
            self.open((0..guesses.len()).filter(|&at| matches!(guesses[at], Guess::Blocks(_))))?;
        }
        Ok(())
    }

    /// The files that were opened at the start, and are not excluded.
    pub fn opened_to_train_on(&self) -> impl Iterator<Item = usize> {
        self.opened.iter().copied().filter(|&at| !self.steering.excludes_file(at as u32))
    }

    /// A file's layout, if it has been opened and kept.
    pub fn known(&self, file: usize) -> Option<&Layout> {
        self.kept[file].get().map(Arc::as_ref)
    }

    /// The file's tokens, if it is a Megatron or datatrove file. Those are always opened at the
    /// start.
    pub fn stored_tokens(&self, file: usize) -> Option<&dyn StoredTokens> {
        self.known(file)?.tokens()
    }

    /// Opens the file if need be. A shard's layout may be large and is needed once a pass, so it is
    /// left to its decoder.
    pub fn get(&self, file: usize) -> Result<Arc<Layout>, OpenError> {
        if let Some(layout) = self.kept[file].get() {
            return Ok(layout.clone());
        }
        let layout = Arc::new(format::open(&self.listing.files[file], &self.reading)?);
        if let (Some(syntax), Some((other, other_syntax))) =
            (self.guessed_syntax(file, &layout), self.guessed)
            && syntax != other_syntax
        {
            let other = self.listing.files[other].path.display();
            let cause = format!("of it and {other}, one looks like token ids and one like text");
            return Err(OpenError::Faulty(format!("{cause}: {NAME_THE_FORMAT}")));
        }
        if layout.records().is_some_and(|records| records.blocks() > 0) {
            let _ = self.kept[file].set(layout.clone());
        }
        Ok(layout)
    }

    /// A text that happens to hold only numbers must not pass for ids, nor ids for text.
    fn guessed_syntax(&self, file: usize, layout: &Layout) -> Option<Syntax> {
        let (file, syntax) = (&self.listing.files[file], layout.records()?.syntax());
        let is_prose = syntax == Syntax::Whole && (file.size() > 0 || !self.reading.prefer_ids);
        (file.format == Format::Auto && (is_prose || syntax == Syntax::IdLines)).then_some(syntax)
    }

    /// Evenly spaced files, and the first of each family of names that differ only in their digits.
    pub fn sample(&self) -> Vec<usize> {
        let files = &self.listing.files;
        if files.len() <= 2 * SAMPLED_FILES {
            return (0..files.len()).collect();
        }
        let (mut families, root) = (HashSet::new(), self.listing.common_folder().as_os_str().len());
        let is_first = |&at: &usize| {
            let (path, text_key, format, example_keys, selection) = files[at].key();
            let letters = path.as_encoded_bytes()[root..].iter().filter(|it| !it.is_ascii_digit());
            families.insert((
                Vec::from_iter(letters.copied()),
                text_key,
                format as u8,
                example_keys.is_set(),
                selection.0.is_set(),
            ))
        };
        let firsts: Vec<_> = (0..files.len()).filter(is_first).collect();
        let spaced = |len| evenly_spaced(len, SAMPLED_FILES);
        spaced(files.len()).chain(spaced(firsts.len()).map(|at| firsts[at])).collect()
    }
}

/// `count` indices into a list of `len`.
pub fn evenly_spaced(len: usize, count: usize) -> impl Iterator<Item = usize> {
    (0..count as u64).map(move |at| portion(len as u64, at, count as u64) as usize)
}
