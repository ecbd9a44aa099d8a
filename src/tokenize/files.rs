//! Where a tokenizer's files are: in a folder, on the hub, or in the job.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::hub::{Repository, Unreached};
use crate::job::{BUILTIN_TOKENIZER, InlineTokenizer, Job};
use crate::text::{BYTE_ORDER_MARK, is_git_lfs_pointer};

/// No tokenizer is near this size; a path to model weights or data is refused unread.
const MAX_FILE_BYTES: u64 = 256 << 20;

pub enum Files {
    /// `named` is the file that the user pointed at, if it was not the folder.
    Local {
        folder: PathBuf,
        named: Option<String>,
    },
    Hub(Box<Repository>),
    Inline(Arc<InlineTokenizer>),
}

impl Files {
    /// The files of the job's tokenizer, which is called `name`. The builtin one has none.
    pub fn of_job(name: &str, job: &Job) -> Result<Option<Self>, String> {
        match &job.inline_tokenizer {
            Some(inline) => Ok(Some(Self::Inline(inline.clone()))),
            None => Self::locate(name),
        }
    }

    pub fn locate(name: &str) -> Result<Option<Self>, String> {
        (name != BUILTIN_TOKENIZER).then(|| Self::at(name)).transpose()
    }

    /// A job's paths are absolute, so any other name is a hub name.
    fn at(name: &str) -> Result<Self, String> {
        let path = Path::new(name);
        if !path.is_absolute() {
            return Ok(Self::Hub(Box::new(Repository::named(name)?)));
        }
        match (path.metadata(), path.parent(), path.file_name()) {
            (Err(cause), ..) if cause.kind() == ErrorKind::NotFound => {
                Err("there is no such file or folder".to_owned())
            }
            (Err(cause), ..) => Err(cause.to_string()),
            (Ok(found), Some(folder), Some(file)) if !found.is_dir() => Ok(Self::Local {
                folder: folder.to_owned(),
                named: Some(file.to_string_lossy().into_owned()),
            }),
            _ => Ok(Self::Local { folder: path.to_owned(), named: None }),
        }
    }

    /// The contents of `tokenizer.json`, or else of `vocab.json` and `merges.txt`.
    pub fn read_model(&mut self) -> Result<Vec<Vec<u8>>, String> {
        let named = match self {
            Self::Local { named, .. } => named.clone(),
            Self::Hub(_) | Self::Inline(_) => None,
        };
        // Megatron's copies are called gpt2-vocab.json and gpt2-merges.txt.
        let pair_prefix = named.as_deref().and_then(|name| {
            name.strip_suffix("vocab.json").or_else(|| name.strip_suffix("merges.txt"))
        });
        if pair_prefix.is_none()
            && let Some(json) = self.read(named.as_deref().unwrap_or("tokenizer.json"))?
        {
            return Ok(vec![json]);
        }
        let prefix = pair_prefix.unwrap_or_default();
        let (vocab, merges) = (format!("{prefix}vocab.json"), format!("{prefix}merges.txt"));
        match (self.read(&vocab)?, self.read(&merges)?, &*self) {
            (Some(vocab), Some(merges), _) => Ok(vec![vocab, merges]),
            (.., Self::Hub(repository)) => Err(repository.why_no_tokenizer()),
            (Some(_), None, _) => Err(format!("{vocab} needs {merges} beside it")),
            (None, Some(_), _) => Err(format!("{merges} needs {vocab} beside it")),
            (None, None, _) => Err(NO_TOKENIZER.to_owned()),
        }
    }

    /// A file's contents, or `None` if there is no such file or it is [`Self::unreached`].
    pub fn read(&mut self, name: &str) -> Result<Option<Vec<u8>>, String> {
        match self {
            Self::Local { folder, .. } => read_local(&folder.join(name)),
            Self::Hub(repository) => repository.read(name),
            Self::Inline(inline) => {
                Ok(inline.files.get(name).map(|text| text.clone().into_bytes()))
            }
        }
    }

    /// Whoever reads files must warn of those of these that could have changed the result.
    pub fn unreached(&self) -> Unreached {
        match self {
            Self::Hub(repository) => repository.unreached(),
            Self::Local { .. } | Self::Inline(_) => Unreached::default(),
        }
    }
}

pub const NO_TOKENIZER: &str = "it has neither tokenizer.json nor vocab.json with merges.txt; \
    transformers writes a tokenizer.json with AutoTokenizer.from_pretrained(...).save_pretrained(...)";

pub fn read_local(path: &Path) -> Result<Option<Vec<u8>>, String> {
    let unreadable = |cause| format!("cannot read {}: {cause}", path.display());
    match path.metadata() {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(unreadable(cause)),
        Ok(found) if !found.is_file() || found.len() > MAX_FILE_BYTES => {
            Err(format!("{} is not a file of at most {} MiB", path.display(), MAX_FILE_BYTES >> 20))
        }
        Ok(_) => std::fs::read(path).map(Some).map_err(unreadable),
    }
}

pub fn parse_json(name: &str, bytes: &[u8]) -> Result<Value, String> {
    if is_git_lfs_pointer(bytes) {
        return Err(format!("{name} is a Git LFS pointer: run `git lfs pull` to fetch it"));
    }
    let bytes = bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(bytes);
    match serde_json::from_slice(bytes) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(format!("{name} is not a JSON object")),
        Err(cause) => Err(format!("it is not a valid {name}: {cause}")),
    }
}
