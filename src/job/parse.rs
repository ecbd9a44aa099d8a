//! From a map of settings to a job.

use std::path::Path;

use super::known::{self, Scope};
use super::tokenizer::{
    MAX_TOKEN_ID, locate_tokenizer, parse_template, parse_token, parse_tokenizer,
};
use super::values::Values;
use super::{
    ExcludeSetting, Job, LossPer, MAX_SEQ_LEN, MAX_SHUFFLE_FILES, OnError, Overflow, Packing,
    Settings, StreamVersion, TrainOn, cache, carried, data, fim, names, objective,
};
use crate::error::{Result, fail};
use crate::frozen::{SHUFFLE_FILES, SHUFFLE_ROWS, SHUFFLE_TOKENS};

impl Job {
    /// Checks job settings. Relative paths start at `base`.
    pub fn parse(settings: &Settings, base: &Path) -> Result<Self> {
        let values = Values::new(settings, Scope::Job)?;
        let data = data::parse(&values, base)?;
        names::check(&data)?;
        let (tokenizer, inline_tokenizer) = parse_tokenizer(&values, base)?;
        let Some(seq_len) = values.integer::<u32>("seq_len", 1..=MAX_SEQ_LEN)? else {
            fail!(Settings, "seq_len is missing: give the length of a row in tokens");
        };
        let row = u64::from(seq_len);
        let objective = values.choice("objective")?.unwrap_or_default();
        let mut job = Self {
            data,
            exclude: ExcludeSetting::parse(&values, base)?,
            tokenizer,
            inline_tokenizer,
            bos: parse_token(&values, "bos")?,
            eos: parse_token(&values, "eos")?,
            pad_id: values.integer("pad_id", 0..=MAX_TOKEN_ID)?,
            split_special_tokens: values.flag("split_special_tokens")?,
            chat_template: parse_template(&values, base)?,
            train_on: values.choice("train_on")?.unwrap_or(TrainOn::Assistant),
            objective,
            mask_rate: objective::parse_mask_rate(&values, objective)?,
            fim_spm_rate: fim::parse_chance(&values, "fim_spm_rate")?,
            fim_tokens: fim::parse_tokens(&values)?,
            carry: carried::parse_carry(&values)?,
            loss_per: values.choice("loss_per")?.unwrap_or(LossPer::Token),
            seq_len,
            packing: values.choice("packing")?.unwrap_or(Packing::BestFit),
            overflow: values.choice("overflow")?.unwrap_or(Overflow::Auto),
            overlap: values.integer("overlap", 0..=row - 1)?.unwrap_or(0),
            shuffle: values.flag("shuffle")?.unwrap_or(true),
            seed: values.integer("seed", 0..=u64::MAX)?.unwrap_or(0),
            shuffle_tokens: (values.integer("shuffle_tokens", 1..=1 << 34)?)
                .unwrap_or((SHUFFLE_ROWS * row).max(SHUFFLE_TOKENS)),
            shuffle_files: (values.integer("shuffle_files", 1..=MAX_SHUFFLE_FILES)?)
                .unwrap_or(SHUFFLE_FILES),
            stream_version: (values
                .integer("stream_version", 1..=StreamVersion::NEWEST.number().into())?)
            .and_then(StreamVersion::new),
            repeat: values.flag("repeat")?.unwrap_or(false),
            epoch_tokens: values.integer("epoch_tokens", 1..=1 << 60)?,
            on_error: values.choice("on_error")?.unwrap_or(OnError::Fail),
            workers: values.integer("workers", 1..=1024)?,
            cache: cache::parse_folder(&values, base)?,
            cache_bytes: cache::parse_bytes(&values)?,
            text_only: false,
            opens_every_file: false,
            names_lines: false,
            names_documents: false,
            is_derived: false,
            cuts_examples: false,
        };
        // Under `repeat` an epoch does nothing but start the sources afresh, which limits forbid.
        if job.repeat && job.has_limits() {
            job.epoch_tokens = None;
        }
        job.check_combinations()?;
        Ok(job)
    }
}

/// Separates the job's settings from the reader's, and refuses names that are neither.
pub fn split(settings: Settings) -> Result<(Settings, Settings)> {
    let (mut job, mut reader) = (Settings::new(), Settings::new());
    for (name, value) in settings {
        match known::scope_of(&name)? {
            Scope::Job => job.insert(name, value),
            Scope::Reader => reader.insert(name, value),
        };
    }
    Ok((job, reader))
}

/// Checks the names in a job that may be incomplete, and makes its paths start at `base`.
pub fn anchor_paths(settings: &mut Settings, base: &Path) -> Result<()> {
    let tokenizer = Values::new(settings, Scope::Job)?.text("tokenizer")?;
    if let Some(located) = tokenizer.map(|name| locate_tokenizer(name, base)).transpose()? {
        settings["tokenizer"] = located.into();
    }
    if let Some(template) = parse_template(&Values::unchecked(settings), base)? {
        settings["chat_template"] = template.into();
    }
    if let Some(folder) = cache::parse_folder(&Values::unchecked(settings), base)? {
        settings["cache"] = folder.into();
    }
    ExcludeSetting::anchor(settings, base)?;
    settings.get_mut("data").map_or(Ok(()), |data| data::anchor(data, base))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_survives_the_trip_to_the_daemon() {
        for eos in [json!("auto"), json!("none"), json!("</s>"), json!(7)] {
            let settings = json!({
                "data": [{"path": "a", "weight": 0.1}, {"path": ["b", "/c"], "weight": 2}],
                "tokenizer": "./t", "seq_len": 8, "bos": eos, "eos": eos, "repeat": true, "text_key": "x.y",
            });
            let job = Job::parse(settings.as_object().unwrap(), Path::new("/base")).unwrap();
            assert_eq!(job.data[1].path, ["/base/b", "/c"]);
            assert_eq!(job.tokenizer.as_deref(), Some("/base/t"));
            assert_eq!(Job::parse(&job.to_settings(), Path::new("/other")).unwrap(), job);
        }
    }
}
