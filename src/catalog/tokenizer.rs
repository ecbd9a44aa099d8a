//! Finding a tokenizer's files and chat templates: in a folder, on the hub, or in the job.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Result, fail};
use crate::job::{BUILTIN_TOKENIZER, InlineTokenizer, Job, is_template_text};
use crate::storage::{HubModel, Storage, read_small};
use crate::tokenize::{CONFIG_FILES, Definition, Jinja, MAKERS_FILES, Unreached};

/// The job's tokenizer, if it has one.
pub fn read_tokenizer(job: &Job, storage: &Storage) -> Result<Option<Definition>> {
    let Some(name) = job.tokenizer.as_deref() else { return Ok(None) };
    let read = || -> Result<_> {
        let Some(mut files) = ModelFiles::of(name, job, storage)? else {
            return Ok(Definition::builtin());
        };
        let contents = files.read_vocabulary()?;
        let configs = CONFIG_FILES.iter().map(|file| files.read(file)).collect::<Result<_>>()?;
        let is_one_file = contents.len() == 1;
        let mut definition = Definition::new(name, contents, configs, files.unreached())?;
        definition.is_as_written =
            is_one_file && matches!(files, ModelFiles::Local { named: Some(_), .. });
        Ok(definition)
    };
    read()
        .map(Some)
        .map_err(|cause| cause.within(format_args!("cannot load the tokenizer {name:?}")))
}

/// The job's chat templates. Only jobs with examples call this, so no other makes these requests to
/// the hub.
pub fn read_templates(job: &Job, storage: &Storage) -> Result<Jinja> {
    let read = || match (job.chat_template.as_deref(), job.tokenizer.as_deref()) {
        (Some(text), _) if is_template_text(text) => Ok(Jinja::of_text(text.to_owned())),
        (Some(path), _) => match read_small(Path::new(path))? {
            Some(bytes) => Jinja::of_file(path, bytes),
            None => fail!(Settings, "{path} does not exist, and is not Jinja text either"),
        },
        (None, None) => Ok(Jinja::default()),
        (None, Some(name)) => {
            let Some(mut files) = ModelFiles::of(name, job, storage)? else {
                return Ok(Jinja::default());
            };
            let found = Jinja::of_model(|file| files.read(file))?;
            Ok(Jinja { unreached: files.unreached(), ..found })
        }
    };
    read().map_err(|cause| cause.within("chat_template"))
}

/// The job's templates as text, unless reading them would take requests to the hub.
pub fn local_templates(job: &Job, storage: &Storage) -> Option<String> {
    let is_local = job.chat_template.is_some() || Path::new(job.tokenizer.as_ref()?).is_absolute();
    is_local.then(|| format!("{:?}", read_templates(job, storage)))
}

enum ModelFiles {
    /// `named` is the file that the user pointed at, if it was not the folder.
    Local {
        folder: PathBuf,
        named: Option<String>,
    },
    Hub(Box<HubModel>),
    Inline(Arc<InlineTokenizer>),
}

impl ModelFiles {
    /// The files of the job's tokenizer, which is called `name`. The builtin one has none.
    fn of(name: &str, job: &Job, storage: &Storage) -> Result<Option<Self>> {
        match &job.inline_tokenizer {
            Some(inline) => Ok(Some(Self::Inline(inline.clone()))),
            None => (name != BUILTIN_TOKENIZER).then(|| Self::at(name, storage)).transpose(),
        }
    }

    /// A job's paths are absolute, so any other name is a hub name.
    fn at(name: &str, storage: &Storage) -> Result<Self> {
        let path = Path::new(name);
        if !path.is_absolute() {
            return Ok(Self::Hub(Box::new(storage.hub_model(name)?)));
        }
        match (path.metadata(), path.parent(), path.file_name()) {
            (Err(cause), ..) if cause.kind() == ErrorKind::NotFound => {
                fail!(Settings, "there is no such file or folder")
            }
            (Err(cause), ..) => fail!(Settings, "{cause}"),
            (Ok(found), Some(folder), Some(file)) if !found.is_dir() => Ok(Self::Local {
                folder: folder.to_owned(),
                named: Some(file.to_string_lossy().into_owned()),
            }),
            _ => Ok(Self::Local { folder: path.to_owned(), named: None }),
        }
    }

    /// The contents of `tokenizer.json`, or else of `vocab.json` and `merges.txt`, or of a maker's file.
    fn read_vocabulary(&mut self) -> Result<Vec<Vec<u8>>> {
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
        let pair = (self.read(&vocab)?, self.read(&merges)?);
        // A file that the hub could not be asked for would come before a maker's.
        if let (Self::Hub(model), (None, _) | (_, None)) = (&*self, &pair)
            && let Some(cause) = model.why_not_found()
        {
            return Err(cause);
        }
        match pair {
            (Some(vocab), Some(merges)) => return Ok(vec![vocab, merges]),
            (Some(_), None) => fail!(Settings, "{vocab} needs {merges} beside it"),
            (None, Some(_)) => fail!(Settings, "{merges} needs {vocab} beside it"),
            (None, None) => {}
        }
        match MAKERS_FILES.iter().find_map(|file| self.read(file).transpose()) {
            Some(contents) => Ok(vec![contents?]),
            None => fail!(
                Settings,
                "it has no tokenizer.json, vocab.json with merges.txt, tekken.json or tokenizer.model: \
                 name the tokenizer's file, or write a tokenizer.json with \
                 AutoTokenizer.from_pretrained(...).save_pretrained(...)"
            ),
        }
    }

    /// A file's contents, or `None` if there is no such file or it is [`Self::unreached`].
    fn read(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Local { folder, .. } => read_small(&folder.join(name)),
            Self::Hub(model) => model.read(name),
            Self::Inline(inline) => {
                Ok(inline.files.get(name).map(|text| text.clone().into_bytes()))
            }
        }
    }

    /// The tokenizer is refused if one of these files could have changed it.
    fn unreached(&self) -> Unreached {
        match self {
            Self::Hub(model) if let Some((files, cause)) = model.unreached() => Unreached {
                files: files.to_vec(),
                cause: cause.to_owned(),
                folder: model.snapshot(),
            },
            _ => Unreached::default(),
        }
    }
}
