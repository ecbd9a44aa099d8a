//! What is said over the socket: one request, the log, a reply, and perhaps a later failure.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::batch::JobFields;
use crate::error::Error;
use crate::job::Settings;
use crate::ledger::Repeats;
use crate::ring::RingSpec;
use crate::state::{EpochLength, Fingerprint, History, Position, SavedSource, Stamp, State};

/// Covers the messages and the slot layout. A daemon serves only clients of its own version.
pub const PROTOCOL_VERSION: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub protocol: u32,
    /// Left out by a client that attaches to whatever the daemon serves.
    pub job: Option<Settings>,
    /// The stream that this client has been reading, if any.
    pub reading: Option<Identity>,
    pub reader: Settings,
    /// The UUID of the reader's GPU, since numbers differ from process to process.
    pub gpu: Option<String>,
    /// The client's view of the file system, unless the daemon is known to have the same.
    pub view: Option<String>,
    /// The digest of the job's inputs in that view, once the daemon has asked for it.
    pub inputs: Option<String>,

    pub want: Want,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Want {
    /// A ring of batches from a position, or from the start. To seek is to ask again.
    Batches { from: Option<Position> },
    /// A ring of batches from `steps` steps after a position, which only reading them can find.
    Skip { from: Position, steps: u64 },
    StepCount {
        epoch: u64,
        /// Whether to count the epoch as it goes on after the reader's replan.
        follows_replan: bool,
    },
    /// A ring of batches from where a saved state goes on.
    Resume { state: Box<State>, may_replan: bool },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// Comes first, and with it the descriptor of the daemon's log.
    Log {
        pid: u32,
    },
    /// The client has another view. It is to ask again, with the digest of its inputs.
    ShowInputs,
    /// The digest of a job's inputs, as `batchring list-inputs` found them.
    Inputs(String),
    /// The client sees other files, and needs a daemon of its own.
    OtherInputs,
    /// The ring will have a name, so it is made only when a bell says that the client is waiting.
    RingWhenReady,
    Attached(Box<Attached>),

    StepCount(EpochLength),
    /// May also follow `Attached`; it then stands after the last slot published.
    Failed(Error),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Attached {
    pub ring: RingSpec,
    /// If there are any, their descriptor follows the ring's.
    pub device_slots: Option<DeviceSlots>,
    pub about: About,
    /// Where the ring's first batch comes from.
    pub position: Position,
    pub repeats: Option<Repeats>,
    /// What the user should hear of a replan.
    pub warning: Option<String>,
}

/// Device memory of `bytes` bytes, in which slot n's arrays start at `offset + n * stride`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DeviceSlots {
    pub bytes: usize,
    pub offset: usize,
    pub stride: usize,
}

/// What must stay the same for as long as one reader lives, through seeks and restarts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub fingerprint: Fingerprint,
    pub files: Stamp,
    /// The commit of each data set on the hub.
    pub commits: BTreeMap<String, String>,

    pub history: History,
}

/// What a client can tell its user about the daemon and the stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct About {
    pub daemon_pid: u32,
    pub log: Option<String>,
    pub workers: usize,
    pub identity: Identity,
    pub seq_len: u32,
    pub is_endless: bool,
    pub fields: JobFields,
    pub vocab_size: u32,
    pub pad_id: u32,
    /// A [`Portrait`](crate::tokenize::Portrait), which the client only passes on.
    pub tokenizer: serde_json::Value,
    /// Each source's path.
    pub paths: Vec<String>,

    /// What a state says of the sources.
    pub saved_sources: Vec<SavedSource>,
    /// The files that `exclude` was read from.
    pub exclude_files: Vec<String>,
    pub files: usize,
    pub files_passed_over: usize,
    /// Why the job may not train on what its user means.
    pub warnings: Vec<String>,
}
