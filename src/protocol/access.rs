//! What decides which remote data a process may read, and where it looks for it.
//!
//! A daemon has the environment of the reader that started it. So only readers with the same access
//! may share one.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::process::Command;

use super::view::own_view;
use crate::job::Job;
use crate::text::digest;

const PREFIXES: [&str; 8] =
    ["AWS_", "AZURE_", "AZURITE_", "GCE_", "GOOGLE_", "HF_TOKEN", "HUGGING_FACE_", "IDENTITY_"];
const NAMES: [&str; 7] = [
    "BATCHRING_NETWORK_PATIENCE_S",
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN",
    "HF_HUB_OFFLINE",
    "HOME",
    "XDG_CACHE_HOME",
];

/// The variables as they were when a reader was made. A local job has none.
#[derive(Clone)]
pub struct Access(Option<BTreeMap<OsString, OsString>>);

impl Access {
    pub fn of(job: &Job) -> Self {
        Self(job.is_remote().then(|| std::env::vars_os().filter(|it| matters(&it.0)).collect()))
    }

    /// A digest of the variables and of the view of the file system, since another container has
    /// other files of credentials.
    pub fn digest(&self) -> Option<String> {
        let parts = self.0.as_ref()?.iter().flat_map(|(name, value)| [name, value]);
        Some(digest([digest(parts.map(|part| part.as_encoded_bytes())), own_view()]))
    }

    /// Gives the variables to a daemon, whatever has since become of this process's environment.
    pub fn lend_to(&self, daemon: &mut Command) {
        let Some(variables) = &self.0 else { return };
        for (name, _) in std::env::vars_os().filter(|it| matters(&it.0)) {
            daemon.env_remove(name);
        }
        daemon.envs(variables);
    }
}

fn matters(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    NAMES.contains(&&*name)
        || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || name.to_lowercase().ends_with("_proxy")
}
