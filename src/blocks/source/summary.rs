//! What a source's files add up to: for fingerprints, for reports, and for the budget of memory.

use std::path::Path;

use super::Source;
use super::division::Division;
use crate::catalog::common_folder;
use crate::error::Result;
use crate::format::{self, Guess, Layout};
use crate::frozen::USUAL_COMPRESSION;
use crate::job::Format;
use crate::storage::open_each;
use crate::text::digest;

/// One file as a report shows it.
pub struct FileSummary<'a> {
    pub path: &'a Path,
    pub bytes: u64,
    /// The format's name, or "" if the file has not been opened.
    pub format: String,
    /// For each part that must be read from its start, about how many bytes it decodes to.
    pub runs: Vec<u64>,
}

/// What stands for a file's format in a digest.
#[derive(Clone, Copy)]
pub enum Naming {
    /// The format that the file turned out to have. Every file must have been opened.
    Found,
    /// The `format` setting, where that cuts a text in a way that content would not suggest.
    Given,
}

impl Source {
    /// The files as far as they are known without opening any more.
    pub fn files(&self) -> impl Iterator<Item = FileSummary<'_>> {
        (0..self.file_count()).map(|at| self.summary(at, self.layouts.known(at)))
    }

    /// Opens every file, and fails at the first that cannot be read and is not excluded.
    pub fn opened_files(&self) -> Result<Vec<FileSummary<'_>>> {
        open_each(&Vec::from_iter(0..self.file_count()), self.is_remote(), |&at| {
            match self.layouts.get(at) {
                Err(_) if self.steering.excludes_file(at as u32) => Ok(self.summary(at, None)),
                Err(cause) => Err(cause.at(&self.listing.files[at].path)),
                Ok(layout) => Ok(self.summary(at, Some(&layout))),
            }
        })
    }

    /// What the files that were opened at the start turned out to be.
    pub fn formats(&self) -> impl Iterator<Item = String> {
        self.layouts.opened.iter().filter_map(|&at| self.layouts.known(at)).map(Layout::name)
    }

    /// The size of the files that hold the source's records.
    pub fn bytes(&self) -> u64 {
        self.listing.files.iter().map(|file| file.size()).sum()
    }

    /// The size of the files whose tokens a window holds in memory: all but those of stored
    /// documents.
    pub fn bytes_to_tokenize(&self) -> u64 {
        let files = (0..self.file_count()).filter(|&at| self.layouts.stored_tokens(at).is_none());
        files.map(|at| self.listing.files[at].size()).sum()
    }

    /// The number of shards that the source reads at a time, from stream version 2 on.
    pub fn lanes(&self) -> usize {
        if let Division::Strands(strands) = &self.division { strands.lanes.len() } else { 0 }
    }

    /// The most memory that a decoder needs, among the opened files of more than `least_bytes`.
    pub fn decoder_bytes(&self, least_bytes: u64) -> u64 {
        let large =
            self.layouts.opened.iter().filter(|&&at| self.listing.files[at].size() > least_bytes);
        let shards =
            large.filter_map(|&at| self.layouts.known(at)?.records()).filter(|it| it.blocks() == 0);
        shards.map(|records| records.decoder_bytes()).max().unwrap_or(0)
    }

    /// A digest of what shapes the stream, if each file had the size that `size_of` gives, or were
    /// not there for `None`. Moving all the files together keeps it.
    pub fn digest(&self, naming: Naming, size_of: impl Fn(usize, u64) -> Option<u64>) -> String {
        let of_settings = self.digest_of_settings(naming, size_of);
        if self.has_new_holdout { digest([&of_settings, "holdout_by"]) } else { of_settings }
    }

    /// The same without the default of `holdout_by`. It is the digest under `"@content"`.
    pub fn digest_of_settings(
        &self,
        naming: Naming,
        size_of: impl Fn(usize, u64) -> Option<u64>,
    ) -> String {
        let size_of = &size_of;
        let all = self.listing.files.iter().enumerate();
        let files = all.filter_map(|(at, file)| Some((at, file, size_of(at, file.size())?)));
        let first = files.clone().next().map_or(Path::new("/none"), |(_, file, _)| &file.path);
        let last = files.clone().next_back().map_or(first, |(_, file, _)| &file.path);
        let root = common_folder(first, last);
        digest(files.flat_map(|(at, file, size)| {
            let relative = file.path.strip_prefix(root).expect("the folder is common to all");
            let relative =
                file.lasting_name().unwrap_or(relative.as_os_str()).as_encoded_bytes().to_vec();
            let sizes =
                std::iter::once(size).chain(file.with_companions().skip(1).map(|it| it.size()));
            let sizes = sizes.flat_map(u64::to_le_bytes).collect();
            let format = match (naming, file.format) {
                (_, Format::TsvUnquoted) => Some("tsv-unquoted".into()),
                (Naming::Found, _) => {
                    self.layouts.known(at).map(Layout::name).filter(|it| it != "jsonl")
                }
                (_, Format::Lines) => Some("lines".into()),
                (_, Format::Paragraphs) => Some("paragraphs".into()),
                _ => None,
            };
            let keys = Some(&*file.example_keys).filter(|keys| keys.is_set());
            let keys = keys.map(|keys| serde_json::json!(keys).to_string());
            let selection = Some(file.selection()).filter(|it| it.0.is_set() || it.1.is_some());
            let selection = selection.map(|it| serde_json::json!(it).to_string());
            let always = [relative, sizes, file.text_key.as_bytes().to_vec()];
            always
                .into_iter()
                .chain(format.into_iter().chain(keys).chain(selection).map(String::into_bytes))
        }))
    }

    fn summary(&self, at: usize, layout: Option<&Layout>) -> FileSummary<'_> {
        let (file, format) =
            (&self.listing.files[at], layout.map(Layout::name).unwrap_or_default());
        let guessed = || {
            Vec::from_iter(
                (format::guess(file) == Guess::Archive).then(|| file.size() * USUAL_COMPRESSION),
            )
        };
        FileSummary {
            path: &file.path,
            bytes: file.size(),
            format,
            runs: layout.map_or_else(guessed, Layout::runs),
        }
    }
}
