//! A saved state, as a client shows it to its daemon.

use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use super::position::Position;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub fingerprint: Fingerprint,
    /// What it says of each source, and of its last replan. Only a daemon reads these texts.
    pub roster: Option<String>,
    pub replan: Option<String>,
    pub position: Position,
}
