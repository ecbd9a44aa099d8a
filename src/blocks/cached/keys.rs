//! All that decides what a file's records give.
//!
//! Every field of a job counts unless it is cleared here, whether or not a setting gives it. One that
//! is forgotten then costs a miss, and never gives a stale hit.

use std::sync::{Arc, OnceLock};

use crate::blocks::source::Source;
use crate::format::DataFile;
use crate::job::{
    DataEntry, HoldoutSetting, Job, Limits, LossPer, Overflow, Packing, RecipeSettings,
};
use crate::text::digest;

pub struct SourceKeys {
    /// A digest for each of its entries of `data`.
    of_entries: Vec<String>,
    of_files: Vec<OnceLock<String>>,
    of_all_files: OnceLock<String>,
}

impl SourceKeys {
    /// One for each source, or `None` if it has nothing to tokenize or a file that may change unnoticed.
    /// `tokenizer` says all that decides the ids.
    pub fn of_job(job: &Job, sources: &[Arc<Source>], tokenizer: &str) -> Vec<Option<Self>> {
        let of_job = digest([tokenizer, &of_job(job)]);
        let of_source = |(source, entries): (&Arc<Source>, &[DataEntry])| {
            let files = &source.listing.files;
            let of_entry =
                |(at, entry)| digest([&of_job, &of_entry(entry), &source.reading_facts(at)]);
            let has_versions = files.iter().all(|file| file.lasting_version().is_some());
            (has_versions && source.bytes_to_tokenize() > 0).then(|| Self {
                of_entries: entries.iter().enumerate().map(of_entry).collect(),
                of_files: files.iter().map(|_| OnceLock::new()).collect(),
                of_all_files: OnceLock::new(),
            })
        };
        sources.iter().zip(job.source_entries()).map(of_source).collect()
    }

    /// Samples of a local file's bytes count too. Files that were written in the same tick of the clock
    /// may have the same size and times, and a link or a rename may put one in the other's place.
    pub fn of_file(&self, source: &Source, file: u32) -> &str {
        let samples = || source.digest_of_ends(file).unwrap_or_default();
        self.of_files[file as usize]
            .get_or_init(|| digest([self.of_facts(source, file), samples()]))
    }

    fn of_facts(&self, source: &Source, file: u32) -> String {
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
    }

    /// Blocks that can be read alone are numbered through all the files.
    pub fn of_all_files(&self, source: &Source) -> &str {
        let facts = (0..source.file_count() as u32).map(|file| self.of_facts(source, file));
        self.of_all_files.get_or_init(|| digest(facts.chain(source.content_digest())))
    }
}

/// The job without what chooses files, orders documents or makes rows. The tokenizer and its templates
/// count by their content.
fn of_job(job: &Job) -> String {
    let reading = Job {
        data: Vec::new(),
        exclude: None,
        tokenizer: None,
        inline_tokenizer: None,
        chat_template: None,
        mask_rate: None,
        fim_spm_rate: None,
        fim_tokens: None,
        carry: Vec::new(),
        loss_per: LossPer::Token,
        seq_len: 0,
        packing: Packing::BestFit,
        overflow: Overflow::Auto,
        overlap: 0,
        shuffle: false,
        seed: 0,
        shuffle_tokens: 0,
        shuffle_files: 0,
        stream_version: None,
        repeat: false,
        epoch_tokens: None,
        workers: None,
        cache: None,
        cache_bytes: None,
        names_documents: false,
        cuts_examples: false,
        ..job.clone()
    };
    format!("{reading:?}")
}

/// The same for an entry of `data`. Its `keep` and `loss_weight`, and the job's `carry`, count as the
/// source applies them: `split` or a replan's state may decide that.
fn of_entry(entry: &DataEntry) -> String {
    let reading = DataEntry {
        path: Vec::new(),
        views: Vec::new(),
        name: None,
        weight: None,
        limits: Limits::default(),
        config: None,
        split: None,
        keep_duplicates: false,
        exclude: None,
        keep: None,
        fim_rate: None,
        loss_weight: None,
        overflow: None,
        ..entry.clone()
    };
    format!("{reading:?}")
}
