//! States. Whatever parses must survive being saved, and must be resumed, replanned or refused.

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::input::{byte, pick, until};
use crate::catalog::Inputs;
use crate::error::{ErrorKind, Result};
use crate::job::{Job, ReaderSettings};
use crate::state::{self, History, LeftAt, Position, SavedBy, SavedDeal, SavedSource, State};
use crate::storage::Storage;
use crate::stream::{self, Batches, Continuation, Stream};

/// A position may lie any number of windows ahead, so the work is given up after this many waits.
const MOST_WAITS: u32 = 60;

thread_local! {
    static FOLDER: TempDir = write_corpus();
    static STOPS: Vec<Stop> = FOLDER.with(|folder| make_stops(folder.path()));
}

/// A point in a run: a job, with a state that was replanned from the stop before.
struct Stop {
    job: Job,
    inputs: Inputs,
    state: State,
}

/// An input that starts with `{` is a stored state. In any other, three bytes choose a state of ours,
/// its release and the job that loads it, and the rest are edits, which get a valid checksum.
pub fn state(input: &[u8]) {
    STOPS.with(|stops| check(stops, input));
}

fn check(stops: &[Stop], mut input: &[u8]) {
    if input.starts_with(b"{") {
        let Ok(found) = state::parse(&String::from_utf8_lossy(input)) else { return };
        check_saving(&found);
        // Its files are not here, so its position and history are put into a state of ours.
        let count = found.position.window.sources.len();
        if let Some(stop) = stops.iter().find(|stop| stop.state.sources.len() == count) {
            let State { fingerprint, sources, .. } = stop.state.clone();
            check_loading(stops, stop, State { fingerprint, sources, ..found });
        }
        return;
    }
    let [from, to] = [0; 2].map(|_| usize::from(byte(&mut input)));
    let mut value = json!(stops[from % stops.len()].state);
    match byte(&mut input) % 5 {
        0 => {}
        1 => value["position"]["digest"] = Value::Null,
        other => value["saved_by"] = ["0.1", "0.2", "9.9"][usize::from(other) - 2].into(),
    }
    while !input.is_empty() {
        edit(&mut value, &mut input);
    }
    let Ok(edited) = serde_json::from_value(value) else { return };
    if let Ok(found) = state::parse(&state::save(edited).to_string()) {
        check_saving(&found);
        check_loading(stops, &stops[(from + to.saturating_sub(127)) % stops.len()], found);
    }
}

fn edit(state: &mut Value, input: &mut &[u8]) {
    let mut all = Vec::new();
    pointers(state, "", &mut all);
    let at = usize::from(u16::from_le_bytes([byte(input), byte(input)]));
    let other = state.pointer(&all[usize::from(byte(input)) % all.len()]).cloned();
    let value = state.pointer_mut(&all[at % all.len()]).unwrap();
    match value {
        Value::Bool(flag) => *flag = !*flag,
        Value::Number(_) | Value::Null => {
            let base = pick(input, &[value.as_u64().unwrap_or(0), 0, 1 << 32, 1 << 40, 1 << 62]);
            *value = base.wrapping_add_signed((byte(input) as i8).into()).into();
        }
        Value::String(text) if all[at % all.len()].ends_with("backlog") => {
            *text = stream::pack(until(input, b"\n"));
        }
        Value::String(_) => *value = other.unwrap(),
        Value::Array(items) if byte(input) < 128 => items.extend(items.last().cloned()),
        Value::Array(items) => drop(items.pop()),
        Value::Object(_) => *value = Value::Null,
    }
}

/// Lists every value below `value`.
fn pointers(value: &Value, pointer: &str, all: &mut Vec<String>) {
    let items = value.as_array().into_iter().flatten().enumerate();
    let items = items.map(|(at, item)| (format!("{pointer}/{at}"), item));
    let members = value.as_object().into_iter().flatten();
    for (pointer, child) in items.chain(members.map(|(key, it)| (format!("{pointer}/{key}"), it))) {
        pointers(child, &pointer, all);
        all.push(pointer);
    }
}

fn check_saving(state: &State) {
    let mut expected = state.clone();
    // Only a window that follows a replan has a backlog to be in.
    if !expected.position.window.follows_replan() {
        expected.position.window.sources.iter_mut().for_each(|cursor| cursor.backlog = 0);
    }
    assert_eq!(state::parse(&state::save(state.clone()).to_string()), Ok(expected));
}

fn check_loading(stops: &[Stop], stop: &Stop, mut state: State) {
    // A replan opens the paths and URLs that a state names, so only ours may stay in it.
    let ours = || stops.iter().flat_map(|stop| &stop.state.sources);
    let confine = |source: &mut SavedSource| {
        source.entry.take_if(|entry| !ours().any(|it| it.entry.as_ref() == Some(entry)));
    };
    state.sources.iter_mut().for_each(confine);
    for removed in state.history.replan.iter_mut().flat_map(|replan| &mut replan.removed) {
        confine(&mut removed.source);
        if let LeftAt::Run(run) = &mut removed.left_at {
            run.settings.retain(|name, _| stop.state.fingerprint.settings.contains_key(name));
        }
    }
    let waits = Cell::new(0);
    match go_on(&stop.job, &stop.inputs, &state, &|| waits.replace(waits.get() + 1) < MOST_WAITS) {
        Ok(_) => {}
        Err(error) => {
            assert!(error.kind() != ErrorKind::System || waits.get() > MOST_WAITS, "{error}")
        }
    }
}

/// Loads a state as the daemon does, and gives the state after a few batches.
fn go_on(job: &Job, inputs: &Inputs, state: &State, waiter: &impl Fn() -> bool) -> Result<State> {
    let job = Job { stream_version: Some(state.fingerprint.version_under(job)), ..job.clone() };
    let open = |history| Stream::open(job.clone(), inputs, history);
    let replanned = open(History::default())?.replan(inputs, state, waiter)?;
    let stream =
        open(replanned.as_ref().map_or(state.history_under(&job), |it| it.history.clone()))?;
    let found = match replanned {
        Some(mut found) => stream.enter(&mut found, waiter).map(|()| found)?,
        None => stream.resume(state, waiter)?,
    };
    let Continuation { history, mut position, window, .. } = found;
    let reader = ReaderSettings::parse(json!({"micro_batch_size": 2}).as_object().unwrap())?;
    let mut batches = Batches::new(stream.clone(), reader, position.clone(), window)?;
    for _ in 0..4 {
        let delivery = batches.next(waiter)?;
        (position.row, position.step) = (delivery.header.next_row, delivery.header.next_step);
        if let Some(note) = delivery.note {
            (position.window, position.digest) = (note.window, note.digest);
        }
    }
    Ok(state_of(&stream, history, position))
}

fn state_of(stream: &Arc<Stream>, history: History, position: Position) -> State {
    let (fingerprint, sources) = (stream.fingerprint.clone(), stream.saved_sources.clone());
    let (saved_by, deal) = (SavedBy::this_release(), SavedDeal::default());
    State { saved_by, fingerprint, sources, history, position, deal, ramp_steps: 0 }
}

fn make_stops(folder: &Path) -> Vec<Stop> {
    let mix = |weights: &[(&str, u32)]| {
        json!(Vec::from_iter(weights.iter().map(|it| json!({"path": it.0, "weight": it.1}))))
    };
    let runs = [
        vec![
            json!({"data": "a"}),
            json!({"data": "b", "repeat": true, "packing": "concat", "overlap": 1}),
            json!({"data": mix(&[("a", 1), ("b", 2)]), "repeat": true, "seq_len": 5}),
            json!({"data": mix(&[("a", 1), ("b", 0), ("c", 3)]), "epoch_tokens": 200}),
            json!({"data": mix(&[("c", 1)]), "repeat": true, "packing": "crop"}),
            json!({"data": "b", "overflow": "truncate"}),
        ],
        vec![json!({"data": mix(&[("a", 1), ("c", 2)]), "max_passes": 9, "max_tokens": 900})],
        vec![json!({"data": mix(&[("a", 1), ("b", 1)]), "epoch_tokens": 90, "stream_version": 1})],
    ];
    let mut stops = Vec::<Stop>::new();
    for (at, changes) in runs.iter().flat_map(|run| run.iter().enumerate()) {
        let mut settings = json!({"seq_len": 8, "shuffle_tokens": 60, "workers": 1});
        let settings = settings.as_object_mut().unwrap();
        settings.extend(changes.as_object().unwrap().clone());
        let job = Job::parse(settings, folder).unwrap();
        let inputs = Inputs::find(&job, &Storage::default()).unwrap();
        let before = stops.last().filter(|_| at > 0).map(|stop| stop.state.clone());
        let before = before.unwrap_or_else(|| {
            let stream = Stream::open(job.clone(), &inputs, History::default()).unwrap();
            state_of(&stream, History::default(), Position::of_epoch(0, inputs.listings.len()))
        });
        let state = go_on(&job, &inputs, &before, &|| true).unwrap();
        stops.push(Stop { job, inputs, state });
    }
    stops
}

fn write_corpus() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (number, name) in ["a/0.ids", "a/1.ids", "b/0.ids.zst", "c/0.ids"].into_iter().enumerate() {
        let line = |at: usize| format!("{at} ").repeat(1 + (at * 7 + number) % 19) + "\n";
        let mut bytes = String::from_iter((0..8 + number).map(line)).into_bytes();
        if name.ends_with(".zst") {
            bytes = zstd::bulk::compress(&bytes, 1).unwrap();
        }
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    folder
}
