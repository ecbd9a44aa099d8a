//! Every setting's name. Flags and spelling suggestions are made from these tables.

use crate::error::{Result, fail};
use crate::text::excerpt;

/// Whether a setting defines the stream, or one reader's view of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Job,
    Reader,
}

/// How a flag's text becomes a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingKind {
    Text,
    Number,
    Flag,
    List,
}

/// A setting's name, kind and one line of help.
pub type Setting = (&'static str, SettingKind, &'static str);

#[rustfmt::skip]
pub const JOB_SETTINGS: &[Setting] = &[
    ("data", SettingKind::List, "Files, folders, globs or URLs"),
    ("format", SettingKind::Text, "auto (default), jsonl, json, parquet, arrow, csv, tsv, tsv-quoted, tsv-unquoted, megatron, ids, uint16, uint32, or plain text as text, lines or paragraphs"),
    ("config", SettingKind::Text, "A data set's configuration, or none to disregard its card (default: the card's)"),
    ("split", SettingKind::Text, "A data set's split, all, or a side of holdout (default: the files for training)"),
    ("keep_duplicates", SettingKind::Flag, "Read links to one file, and copies of it, each on their own"),
    ("text_key", SettingKind::Text, "The field that holds the text; dots go into nested objects (default: text)"),
    ("messages_key", SettingKind::Text, "The field that holds a conversation (default: messages, or another usual name)"),
    ("prompt_key", SettingKind::Text, "The field that holds a prompt (default: prompt)"),
    ("completion_key", SettingKind::Text, "The field that holds its completion (default: completion)"),
    ("ignore_fields", SettingKind::Text, "The fields and roles that an example may lose, such as reasoning,system"),
    ("where", SettingKind::Text, "Keep the records for which this Jinja expression is true, such as 'score >= 3'"),
    ("template", SettingKind::Text, "Jinja that makes a text from a record's fields; or, as JSON, messages or a prompt and a completion"),
    ("holdout", SettingKind::Number, "The share of documents that is split validation, chosen by a hash"),
    ("holdout_by", SettingKind::Text, "A Jinja expression: records that agree in it fall in one split (default: a text, or an example's first prompt)"),
    ("id_key", SettingKind::Text, "The field that names a document (default: a hash of its content)"),
    ("exclude", SettingKind::Text, "Documents and files to leave out: an id, a JSON list, or a text file with one on each line"),
    ("keep", SettingKind::Text, "The chance that a document comes in each pass: a number, or an expression such as 'score / 5'"),
    ("tokenizer", SettingKind::Text, "A hub name, a folder, a tokenizer.json, a vocab.json, or builtin; token ids need none"),
    ("bos", SettingKind::Number, "What begins a document: auto (default: what the tokenizer adds), none, a token or its id"),
    ("eos", SettingKind::Number, "What ends a document: auto (default), none, a token or its id"),
    ("pad_id", SettingKind::Number, "The id in padding (default: the tokenizer's, else EOS, else 0)"),
    ("split_special_tokens", SettingKind::Flag, "Whether special tokens that the data spells are plain text (true) or tokens (false)"),
    ("chat_template", SettingKind::Text, "A Jinja file or text that renders conversations (default: the tokenizer's)"),
    ("train_on", SettingKind::Text, "What gets the loss in a conversation: assistant (default), last or all"),
    ("objective", SettingKind::Text, "What is predicted: next-token (default), masked tokens, or the better side of pairs"),
    ("mask_rate", SettingKind::Number, "The share of tokens that objective masked chooses in each pass (default: 0.15)"),
    ("fim_rate", SettingKind::Number, "The chance that a document is filled in the middle, in each pass (default: 0)"),
    ("fim_spm_rate", SettingKind::Number, "The share of those that have the suffix first (default: 0.5)"),
    ("fim_tokens", SettingKind::Text, "The markers of the prefix, the suffix and the middle, as a JSON list (default: the tokenizer's)"),
    ("carry", SettingKind::Text, "Numeric fields of a record that each batch gets, one entry for each segment, such as margin,score"),
    ("loss_weight", SettingKind::Text, "The weight of a record's targets in loss_mask: a number, or an expression such as 'score / 5'"),
    ("loss_per", SettingKind::Text, "What weighs the same in loss_mask: each token (default) or each document"),
    ("seq_len", SettingKind::Number, "The length of a row in tokens"),
    ("packing", SettingKind::Text, "best-fit (default), concat, pad or crop"),
    ("overflow", SettingKind::Text, "For documents longer than a row: split, truncate or drop (default: split text, refuse examples)"),
    ("overlap", SettingKind::Number, "Tokens repeated between the pieces of a split document"),
    ("shuffle", SettingKind::Flag, "Shuffle blocks, documents and rows (default: true)"),
    ("seed", SettingKind::Number, "The seed of every random choice (default: 0)"),
    ("shuffle_tokens", SettingKind::Number, "Tokens shuffled and packed together (default: 16 M or 256 rows)"),
    ("shuffle_files", SettingKind::Number, "About how many compressed or Parquet files are read at a time (default: 64)"),
    ("stream_version", SettingKind::Number, "The stream version that the run must have (default: the newest, or that of --state)"),
    ("repeat", SettingKind::Flag, "Make the stream endless"),
    ("epoch_tokens", SettingKind::Number, "End an epoch after this many tokens"),
    ("max_passes", SettingKind::Number, "Stop each source after this many passes; the stream ends when all have stopped"),
    ("max_tokens", SettingKind::Number, "Stop each source once it has given this many tokens"),
    ("on_error", SettingKind::Text, "For a bad record: fail (default) or skip"),
    ("workers", SettingKind::Number, "Tokenizing threads (default: the usable cores)"),
    ("cache", SettingKind::Text, "A folder, local or shared by machines, that keeps tokenized data"),
    ("cache_bytes", SettingKind::Number, "The most that the cache may hold (default: half of the free space)"),
];

const READER_SETTINGS: &[&str] = &[
    "micro_batch_size",
    "global_batch_size",
    "global_batch_tokens",
    "rank",
    "world_size",
    "compare_ranks",
    "balance",
    "cp_rank",
    "cp_size",
    "tail",
    "alignment",
    "max_segments",
    "fields",
    "mask_dtype",
    "sliding_window",
    "ignore_index",
    "device",
    "pin",
    "expand_on",
    "slots",
    "ring_backing",
    "timeout_s",
    "state",
    "replan",
];

/// The scope of a setting, or an error that suggests the name that was meant.
pub fn scope_of(name: &str) -> Result<Scope> {
    let job_names = || JOB_SETTINGS.iter().map(|setting| setting.0);
    if job_names().any(|known| known == name) {
        return Ok(Scope::Job);
    }
    if READER_SETTINGS.contains(&name) {
        return Ok(Scope::Reader);
    }
    let known: Vec<_> = job_names().chain(READER_SETTINGS.iter().copied()).collect();
    let name = excerpt(name);
    match habit(&name).or_else(|| closest(&name, &known)) {
        Some(meant) => fail!(Settings, "unknown setting {name:?}: did you mean {meant:?}?"),
        None => fail!(Settings, "unknown setting {name:?}; the settings are {}", known.join(", ")),
    }
}

/// What other loaders call our settings.
fn habit(name: &str) -> Option<&'static str> {
    match name {
        "batch_size" => Some("micro_batch_size"),
        "cache_dir" => Some("cache"),
        "num_workers" => Some("workers"),
        "max_length" | "max_seq_len" | "block_size" => Some("seq_len"),
        "mlm_probability" => Some("mask_rate"),
        "filter" => Some("where"),
        "drop_last" => Some("tail"),
        _ => None,
    }
}

fn closest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    let scored = known.iter().map(|&candidate| (strsim::jaro_winkler(name, candidate), candidate));
    let (score, best) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score > 0.85).then_some(best)
}
