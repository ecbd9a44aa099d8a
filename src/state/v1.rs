//! The migration from format 1, in which 0.1 and 0.2 saved their states.
//!
//! Its `fingerprint.data` has up to three lines: the data's part of the fingerprint, the sources as
//! JSON, and the last replan as JSON.

use serde::Deserialize;

use super::fingerprint::DataPart;
use super::position::{Position, SourceCursor, WindowStart};
use super::replan::{FormerRun, History, LeftAt, RemovedSource, Replan, SourceStart};
use super::source::{SavedBy, SavedSource};
use crate::error::{Result, damaged_state};
use crate::job::Settings;

/// A cursor has four numbers, and the backlog's entries that are used lie above these bits of the third.
const DOCUMENT_BITS: u32 = 32;

#[derive(Deserialize)]
#[serde(untagged)]
enum OldSources {
    Only(String),
    Mixture(Vec<SavedSource>),
}

#[derive(Deserialize)]
struct OldReplan {
    epoch: u64,
    step: u64,
    window: u64,
    clock: u64,
    epoch_tokens: u64,
    bookmarks: Vec<OldStart>,
    #[serde(default)]
    absent: Vec<OldRemoved>,
}

#[derive(Deserialize)]
struct OldStart {
    number: u64,
    width: u64,
    epoch: u64,
    is_short: bool,
    cursor: [u64; 4],
    clear_pass: u64,
    #[serde(default)]
    backlog: String,
}

/// It has either a bookmark or a run.
#[derive(Deserialize)]
struct OldRemoved {
    member: SavedSource,
    bookmark: Option<OldStart>,
    run: Option<OldRun>,
}

#[derive(Deserialize)]
struct OldRun {
    settings: Settings,
    tokenizer: String,
    position: OldPosition,
    replan: Option<OldReplan>,
}

#[derive(Deserialize)]
struct OldPosition {
    window: OldWindow,
    row: u64,
    step: u64,
    micro_step: u32,
}

#[derive(Deserialize)]
struct OldWindow {
    epoch: u64,
    index: u64,
    carried: u32,
    sources: Vec<[u64; 4]>,
}

pub fn saved_by(stream_version: u32) -> SavedBy {
    if stream_version == 1 { SavedBy::Release01 } else { SavedBy::Release02 }
}

pub fn cursor([pass, block, both, tokens]: [u64; 4]) -> SourceCursor {
    let (document, backlog) = (both % (1 << DOCUMENT_BITS), both >> DOCUMENT_BITS);
    SourceCursor { pass, block, document, tokens, backlog }
}

pub fn read_lines(text: &str, saved_by: &SavedBy) -> Result<(DataPart, Vec<SavedSource>, History)> {
    let mut lines = text.splitn(3, '\n');
    let data = DataPart::from(lines.next().unwrap_or_default().to_owned());
    let sources = match lines.next().map(from_json).transpose()? {
        None => Vec::new(),
        Some(OldSources::Mixture(sources)) => sources,
        Some(OldSources::Only(name)) => {
            let files = data.digest.clone();
            let (content, weight, limits, split_special_tokens, entry, steering) =
                Default::default();
            vec![SavedSource {
                name,
                files,
                content,
                weight,
                limits,
                split_special_tokens,
                entry,
                steering,
            }]
        }
    };
    Ok((data, sources, history(lines.next().map(from_json).transpose()?, saved_by)?))
}

fn from_json<'a, T: Deserialize<'a>>(line: &'a str) -> Result<T> {
    serde_json::from_str(line).map_err(|cause| damaged_state(&cause))
}

fn history(replan: Option<OldReplan>, saved_by: &SavedBy) -> Result<History> {
    let migrate = |OldReplan { epoch, step, window, clock, epoch_tokens, bookmarks, absent }| {
        let starts = bookmarks.into_iter().map(start).collect();
        let removed = absent.into_iter().map(|it| removed(it, saved_by)).collect::<Result<_>>()?;
        Ok(Replan { epoch, step, window, clock, epoch_tokens, starts, removed })
    };
    Ok(History { replan: replan.map(migrate).transpose()?, draws_at_once: true })
}

fn start(old: OldStart) -> SourceStart {
    let OldStart { number, width, epoch, is_short, clear_pass, backlog, .. } = old;
    let (cursor, earlier_passes, had_short_epochs) = (cursor(old.cursor), 0, false);
    SourceStart {
        number,
        width,
        epoch,
        is_short,
        cursor,
        clear_pass,
        earlier_passes,
        had_short_epochs,
        backlog,
    }
}

fn removed(old: OldRemoved, saved_by: &SavedBy) -> Result<RemovedSource> {
    let left_at = match (old.bookmark, old.run) {
        (Some(bookmark), _) => LeftAt::Start(start(bookmark)),
        (_, Some(OldRun { settings, tokenizer, position: at, replan })) => {
            let (position, history) = (position(at), history(replan, saved_by)?);
            LeftAt::Run(Box::new(FormerRun { settings, tokenizer, position, history }))
        }
        _ => return Err(damaged_state(&"a removed source has no position")),
    };
    Ok(RemovedSource { source: old.member, saved_by: saved_by.clone(), left_at })
}

fn position(OldPosition { window, row, step, micro_step }: OldPosition) -> Position {
    let OldWindow { epoch, index, carried, sources } = window;
    let sources = sources.into_iter().map(cursor).collect();
    Position {
        window: WindowStart { epoch, index, carried, sources },
        row,
        step,
        micro_step,
        digest: None,
    }
}
