//! A state as users store it, in format 2; docs/internals/stored-formats.md specifies it.
//!
//! torch.distributed.checkpoint loads a checkpoint into the keys of a fresh state, so the outer keys
//! never change. All else is one document, which is kept as the text of `fingerprint.data`.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fingerprint::{DataPart, Fingerprint};
use super::position::{Position, SourceCursor, WindowStart};
use super::replan::History;
use super::saved::{SavedDeal, State};
use super::source::{SavedBy, SavedSource};
use super::v1;
use crate::error::{Result, damaged_state, fail};
use crate::job::Settings;
use crate::text::digest;

const VERSION: u64 = 2;

/// No run saves a state beyond these limits. Parsed, a value takes many times its text, so values
/// are limited too.
pub const MAX_STATE_BYTES: usize = 32 << 20;
const MAX_VALUES: usize = 1 << 20;

/// The document's first member is its checksum, so that it can be checked as the text that it is.
const CHECKSUM_KEY: &str = r#"{"checksum":""#;
const CHECKSUM_DIGITS: usize = 16;

#[derive(Serialize, Deserialize)]
struct OuterKeys {
    version: u64,
    fingerprint: OuterFingerprint,
    epoch: u64,
    step: u64,
    micro_step: u32,
    window: u64,
    row: u64,
    carried: u32,
    /// Each source has four numbers: its pass, block, document and tokens.
    sources: Vec<u64>,
    deal: SavedDeal,
}

#[derive(Serialize, Deserialize)]
struct OuterFingerprint {
    stream_version: u32,
    data: String,
    tokenizer: String,
    settings: Settings,
}

/// All that the outer keys have no place for.
#[derive(Serialize, Deserialize)]
struct StateDocument {
    saved_by: SavedBy,
    data: DataPart,
    sources: Vec<SavedSource>,
    #[serde(default, skip_serializing_if = "is_default")]
    history: History,
    /// How far each source is through its backlog, if there has been a replan.
    #[serde(default, skip_serializing_if = "is_default")]
    backlogs_used: Vec<u64>,
    window_digest: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    ramp_steps: u64,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub fn save(state: State) -> Value {
    let State { saved_by, fingerprint, sources, history, position, deal, ramp_steps } = state;
    let Fingerprint { stream_version, data, tokenizer, settings } = fingerprint;
    let Position { window, row, step, micro_step, digest: window_digest } = position;
    let cursors = window.sources.iter();
    let backlogs_used =
        cursors.clone().filter(|_| window.follows_replan()).map(|it| it.backlog).collect();
    let document = StateDocument {
        saved_by,
        data,
        sources,
        history,
        backlogs_used,
        window_digest,
        ramp_steps,
    };
    let text = serde_json::to_string(&document).expect("a state is plain data");
    let members = &text[1..];
    let mut outer = OuterKeys {
        version: VERSION,
        fingerprint: OuterFingerprint { stream_version, data: String::new(), tokenizer, settings },
        epoch: window.epoch,
        step,
        micro_step,
        window: window.index,
        row,
        carried: window.carried,
        sources: cursors.flat_map(|it| [it.pass, it.block, it.document, it.tokens]).collect(),
        deal,
    };
    outer.fingerprint.data = format!("{CHECKSUM_KEY}{}\",{members}", checksum(&outer, members));
    serde_json::to_value(outer).expect("a state is plain data")
}

/// Reads a state of any format.
pub fn parse(text: &str) -> Result<State> {
    let values = || text.bytes().filter(|byte| b",[{".contains(byte)).count();
    if text.len() > MAX_STATE_BYTES || values() > MAX_VALUES {
        return Err(damaged_state(&"it is far too large"));
    }
    check_version(text)?;
    let mut outer: OuterKeys = serde_json::from_str(text).map_err(|cause| damaged_state(&cause))?;
    let (cursors, []) = outer.sources.as_chunks::<4>() else {
        return Err(damaged_state(&"its position is impossible"));
    };
    let inner = std::mem::take(&mut outer.fingerprint.data);
    let (document, cursors) =
        if outer.version == VERSION {
            let document = read_document(&outer, &inner)?;
            let used = document.backlogs_used.iter().copied().chain(std::iter::repeat(0));
            let cursor = |(&[pass, block, document, tokens], backlog): (&[u64; 4], u64)| {
                SourceCursor { pass, block, document, tokens, backlog }
            };
            let cursors = cursors.iter().zip(used).map(cursor).collect();
            (document, cursors)
        } else {
            let saved_by = v1::saved_by(outer.fingerprint.stream_version);
            let (data, sources, history) = v1::read_lines(&inner, &saved_by)?;
            let (backlogs_used, window_digest, ramp_steps) = Default::default();
            let document = StateDocument {
                saved_by,
                data,
                sources,
                history,
                backlogs_used,
                window_digest,
                ramp_steps,
            };
            (document, cursors.iter().map(|&numbers| v1::cursor(numbers)).collect())
        };
    let StateDocument {
        saved_by, data, sources, history, window_digest: digest, ramp_steps, ..
    } = document;
    let OuterKeys { fingerprint, epoch, step, micro_step, window, row, carried, deal, .. } = outer;
    let OuterFingerprint { stream_version, tokenizer, settings, .. } = fingerprint;
    let window = WindowStart { epoch, index: window, carried, sources: cursors };
    let state = State {
        saved_by,
        fingerprint: Fingerprint { stream_version, data, tokenizer, settings },
        sources,
        history,
        position: Position { window, row, step, micro_step, digest },
        deal,
        ramp_steps,
    };
    state.check_plausible().map(|()| state)
}

/// The version is read by itself first, as a later one may differ in all else.
fn check_version(text: &str) -> Result<()> {
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<u64>,
    }
    match serde_json::from_str(text).map_err(|cause| damaged_state(&cause))? {
        Versioned { version: Some(1..=VERSION) } => Ok(()),
        Versioned { version: Some(version @ 1..) } => fail!(
            State,
            "the state has version {version}, and this batchring reads up to {VERSION}: \
             upgrade batchring"
        ),
        Versioned { .. } => Err(damaged_state(&"it has no version")),
    }
}

fn read_document(outer: &OuterKeys, text: &str) -> Result<StateDocument> {
    let parts = text.strip_prefix(CHECKSUM_KEY).and_then(|rest| rest.split_once("\","));
    if parts.is_none_or(|(saved, members)| saved != checksum(outer, members)) {
        return Err(damaged_state(&"it was cut or edited, as its checksum does not match"));
    }
    serde_json::from_str(text).map_err(|cause| damaged_state(&cause))
}

/// A checksum of the outer keys, without `fingerprint.data`, and of the document's other members.
fn checksum(outer: &OuterKeys, members: &str) -> String {
    let OuterKeys { fingerprint, epoch, step, micro_step, window, row, carried, .. } = outer;
    let OuterFingerprint { stream_version, tokenizer, settings, .. } = fingerprint;
    // The settings are sorted, as whoever stores a state may reorder its keys.
    let settings = std::collections::BTreeMap::from_iter(settings);
    let position = (epoch, step, micro_step, window, row, carried, &outer.sources, outer.deal);
    let keys = serde_json::to_string(&(stream_version, tokenizer, settings, position));
    digest([&keys.expect("a state is plain data"), members])[..CHECKSUM_DIGITS].to_owned()
}
