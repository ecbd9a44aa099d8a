//! All that decides what a file's records give.
//!
//! Every setting counts unless it is listed here. One that is forgotten then costs a miss, and never
//! gives a stale hit.

use std::sync::OnceLock;

use crate::blocks::source::Source;
use crate::format::DataFile;
use crate::job::{HoldoutSetting, Job, RecipeSettings};
use crate::text::digest;

/// The settings that choose files, order documents or make rows. The tokenizer counts by its content.
#[rustfmt::skip]
const NOT_OF_JOB: &[&str] = &[
    "data", "exclude", "tokenizer", "chat_template", "seq_len", "packing", "overflow", "overlap",
    "shuffle", "seed", "shuffle_tokens", "shuffle_files", "stream_version", "repeat", "epoch_tokens",
    "workers", "cache", "cache_bytes", "fim_spm_rate", "fim_tokens",
];
#[rustfmt::skip]
const NOT_OF_ENTRY: &[&str] = &[
    "path", "views", "name", "weight", "max_passes", "max_tokens", "config", "split",
    "keep_duplicates", "exclude", "overflow", "fim_rate",
];

pub struct SourceKeys {
    /// A digest for each of its entries of `data`.
    of_entries: Vec<String>,
    of_files: Vec<OnceLock<String>>,
    of_all_files: OnceLock<String>,
}

impl SourceKeys {
    /// `tokenizer` says all that decides the ids. `None` if a file may change unnoticed.
    pub fn new(job: &Job, index: usize, source: &Source, tokenizer: &str) -> Option<Self> {
        source.listing.files.iter().all(|file| file.lasting_version().is_some()).then_some(())?;
        let without = |mut settings: serde_json::Value, names: &[&str]| {
            let all = settings.as_object_mut().expect("settings are structs");
            all.retain(|name, _| !names.contains(&name.as_str()));
            settings.to_string()
        };
        let of_job =
            without(serde_json::json!(Job { data: Vec::new(), ..job.clone() }), NOT_OF_JOB);
        let reading = format!(
            "{:?}",
            (
                job.text_only,
                source.names_documents,
                source.has_new_holdout,
                source.guessed_syntax()
            )
        );
        let of_entry = |entry| {
            digest([&of_job, &reading, tokenizer, &without(serde_json::json!(entry), NOT_OF_ENTRY)])
        };
        Some(Self {
            of_entries: job.source_entries().nth(index)?.iter().map(of_entry).collect(),
            of_files: source.listing.files.iter().map(|_| OnceLock::new()).collect(),
            of_all_files: OnceLock::new(),
        })
    }

    pub fn of_file(&self, source: &Source, file: u32) -> &str {
        self.of_files[file as usize].get_or_init(|| {
            // Files with companions hold stored documents, which no stretch has.
            let DataFile {
                object,
                entry,
                format,
                text_key,
                example_keys,
                recipe,
                view,
                split_special_tokens,
                index: _,
                untrained: _,
            } = &*source.listing.files[file as usize];
            // An entry has both sides of a hold-out.
            let holdout = recipe.settings.holdout;
            let holdout = holdout.map(|it| HoldoutSetting { keeps_validation: false, ..it });
            let recipe = RecipeSettings { holdout, ..recipe.settings.clone() };
            let reading = (format, text_key, example_keys, recipe, view, split_special_tokens);
            let facts = format!("{:?}", (object.lasting_version(), reading, source.stops_in(file)));
            digest([&self.of_entries[*entry], &facts])
        })
    }

    /// Blocks that can be read alone are numbered through all the files.
    pub fn of_all_files(&self, source: &Source) -> &str {
        let files = 0..source.file_count() as u32;
        self.of_all_files.get_or_init(|| digest(files.map(|file| self.of_file(source, file))))
    }
}
