//! The manifest of a prepared folder, version 1; docs/internals/stored-formats.md describes it.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Result, error, fail};
use crate::ledger::Counts;
use crate::storage::Storage;
use crate::text::without_bom;

pub const MANIFEST_NAME: &str = "batchring.json";
pub const MANIFEST_VERSION: u64 = 1;

/// Where `prepare` works. A folder that has it and no manifest is unfinished.
pub const WORK_FOLDER: &str = ".batchring-prepare";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u64,
    /// A digest of what it was made from, by which `prepare` knows its own work.
    pub input: String,
    /// The release whose reading of records it holds. Releases 0.1 and 0.2 did not say.
    #[serde(default)]
    pub reading: Option<String>,
    /// Null if the input was token ids and no tokenizer was named.
    pub tokenizer: Option<Vocabulary>,
    /// Whether the folder's documents that have a loss mask are conversations or completions.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub examples: bool,
    /// Whether any of its documents' ids come from `id_key`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_id_key: bool,
    pub counts: Counts,
    pub files: Vec<ListedFile>,
}

/// What a reader of the ids needs to know of the tokenizer that made them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vocabulary {
    pub name: String,
    /// The digest of the tokenizer's files.
    pub digest: String,
    pub vocab_size: u32,
    /// The token that the `bos` setting named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bos_id: Option<u32>,
    pub eos_id: Option<u32>,
    pub pad_id: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListedFile {
    pub name: String,
    pub bytes: u64,
}

impl Manifest {
    /// The manifest of `folder`, if it has one.
    pub fn read(storage: &Storage, folder: &Path) -> Result<Option<Self>> {
        let Some(file) = storage.find(folder.join(MANIFEST_NAME))? else { return Ok(None) };
        let mut bytes = vec![0; file.size() as usize];
        file.read_at(&mut bytes, 0)?;
        let path = file.path.display();
        let damaged = |cause| error!(Data, "{path} is damaged ({cause}): prepare the data again");
        let text = String::from_utf8_lossy(&bytes);
        let json: Value = without_bom(&text).parse().map_err(damaged)?;
        if let Some(version) = json.get("version").filter(|version| **version != MANIFEST_VERSION) {
            fail!(
                Data,
                "{path} has version {version}, and this batchring reads {MANIFEST_VERSION}: \
                 upgrade batchring"
            );
        }
        serde_json::from_value(json).map(Some).map_err(damaged)
    }

    /// The manifest of a folder whose data is about to be read, which must then be finished.
    pub fn of_finished(storage: &Storage, folder: &Path) -> Result<Option<Self>> {
        // The work is looked for first, because `prepare` writes the manifest before it removes the work.
        let has_work = storage.exists(&folder.join(WORK_FOLDER))?;
        let manifest = Self::read(storage, folder)?;
        if has_work && manifest.is_none() {
            fail!(
                Data,
                "{} is not finished: run the same `batchring prepare` again, for every shard",
                folder.display()
            );
        }
        Ok(manifest)
    }

    /// Checks that `listed` is in `folder`, at its full size.
    pub fn check_file(storage: &Storage, folder: &Path, listed: &ListedFile) -> Result<()> {
        let path = folder.join(&listed.name);
        let found = match storage.find(path.clone())?.map(|file| file.size()) {
            Some(bytes) if bytes == listed.bytes => return Ok(()),
            Some(bytes) => format!("has {bytes} bytes"),
            None => "is missing".to_owned(),
        };
        fail!(
            Data,
            "{} {found}, and {MANIFEST_NAME} lists it with {} bytes: copy or prepare it again",
            path.display(),
            listed.bytes
        )
    }
}
