//! Files of a Hugging Face model, through the cache that the Python libraries use.
//!
//! The cache is believed first, so a cached tokenizer costs no request and cannot change between
//! the start of a run and its resume.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::files::{NO_TOKENIZER, parse_json, read_local};
use super::hub_http::{Client, Download, Failure};
use crate::network::hub::{self, cache_folder, is_commit, is_plain_name};

/// Why the hub did not answer. From then on, what a cached tokenizer lacks is not asked for. Each rank
/// would wait out the same time-out, and a later answer would change the tokenizer under the job.
static UNREACHABLE: OnceLock<String> = OnceLock::new();

/// Files that a model may have: the cache lacks them, and the hub could not be asked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unreached {
    files: Vec<String>,
    cause: String,
}

impl Unreached {
    /// Names the unreached files that `matter`, if there are any, with the cause and the next step.
    pub fn describe(&self, matter: impl Fn(&str) -> bool) -> Option<String> {
        let files: Vec<_> = self.files.iter().map(String::as_str).filter(|it| matter(it)).collect();
        (!files.is_empty()).then(|| {
            format!(
                "the model may have {}, which the cache lacks, and {}. Run the job once with this \
                 cache on a machine that reaches the hub, or give the tokenizer as a folder",
                files.join(" and "),
                self.cause
            )
        })
    }
}

pub struct Repository {
    name: String,
    revision: String,
    folder: PathBuf,
    /// Known after the first file, so that all files come from one commit.
    commit: Option<String>,
    client: Option<Client>,
    /// Why no more requests are made.
    offline: Option<String>,
    /// Whether a file came from the cache, which means that an earlier download finished.
    was_cached: bool,
    unreached_files: Vec<String>,
}

impl Repository {
    /// Takes `owner/model`, with an optional `@branch`, `@tag` or `@commit`.
    pub fn named(spec: &str) -> Result<Self, String> {
        let (name, revision) = spec.split_once('@').unwrap_or((spec, "main"));
        if name.matches('/').count() > 1
            || !name.split('/').chain(revision.split('/')).all(is_plain_name)
        {
            return Err("there is no such file or folder, and it is not a hub name".to_owned());
        }
        let folder = cache_folder().join(format!("models--{}", name.replace('/', "--")));
        let commit = std::fs::read_to_string(folder.join("refs").join(revision)).ok();
        let commit = commit.as_deref().map_or(revision, str::trim);
        Ok(Self {
            name: name.to_owned(),
            revision: revision.to_owned(),
            commit: is_commit(commit).then(|| commit.to_owned()),
            folder,
            client: None,
            offline: hub::offline_variable().map(|variable| format!("{variable} is set")),
            was_cached: false,
            unreached_files: Vec::new(),
        })
    }

    /// A file's contents, or `None` if the model has no such file or the file is [`Self::unreached`].
    pub fn read(&mut self, file: &str) -> Result<Option<Vec<u8>>, String> {
        if let Some(commit) = &self.commit {
            let cached = self.folder.join("snapshots").join(commit).join(file);
            // A cache that cannot be entered is as good as empty.
            if cached.exists()
                && let Some(bytes) = read_local(&cached)?
            {
                self.was_cached = true;
                return Ok(Some(bytes));
            }
            if self.is_known_to_lack(commit, file) {
                return Ok(None);
            }
        }
        if self.offline.is_none() && self.was_cached {
            self.offline = UNREACHABLE.get().cloned();
        }
        if self.offline.is_none() {
            match self.download(file) {
                // A compute node often has a filled cache and no route to the hub.
                Err(Failure { unreachable: Some(cause), .. }) if self.was_cached => {
                    self.offline = Some(
                        UNREACHABLE
                            .get_or_init(|| format!("there is no answer from {cause}"))
                            .clone(),
                    );
                }
                outcome => return outcome.map_err(|failure| failure.cause),
            }
        }
        self.unreached_files.push(file.to_owned());
        Ok(None)
    }

    /// The files that were asked for so far, of which it is not known whether they exist.
    pub fn unreached(&self) -> Unreached {
        let cause = self.offline.clone().filter(|_| !self.unreached_files.is_empty());
        Unreached { files: self.unreached_files.clone(), cause: cause.unwrap_or_default() }
    }

    /// The cache records single files that the hub lacked, and `hf download` saves a commit's list.
    fn is_known_to_lack(&self, commit: &str, file: &str) -> bool {
        let is_unlisted = || {
            let bytes = read_local(&self.folder.join(format!("trees/{commit}.json"))).ok()??;
            let tree = parse_json("tree", &bytes).ok().filter(|it| it["format_version"] == 1)?;
            Some(!tree["files"].as_object()?.contains_key(file))
        };
        self.folder.join(".no_exist").join(commit).join(file).exists()
            || is_unlisted() == Some(true)
    }

    /// The cause to give when neither kind of tokenizer was found.
    pub fn why_no_tokenizer(&self) -> String {
        match (&self.offline, &self.commit) {
            (Some(cause), _) => format!("it is not in {}, and {cause}", self.folder.display()),
            (None, Some(_)) => NO_TOKENIZER.to_owned(),
            (None, None) => "there is no such file or folder, and the hub has no tokenizer of \
                             that name: check the spelling"
                .to_owned(),
        }
    }

    fn download(&mut self, file: &str) -> Result<Option<Vec<u8>>, Failure> {
        let client = match &self.client {
            Some(client) => client,
            None => self.client.insert(Client::from_env()?),
        };
        let revision = self.commit.as_ref().unwrap_or(&self.revision).replace('/', "%2F");
        let download = client.download(&format!("{}/resolve/{revision}/{file}", self.name))?;
        if self.commit.is_none() {
            self.commit = download.commit.clone().filter(|commit| is_commit(commit));
        }
        // A cache that cannot be written costs a download next time, and nothing else.
        let _ = self.store(file, &download);
        Ok(download.body)
    }

    fn store(&self, file: &str, download: &Download) -> io::Result<()> {
        let Some(commit) = &self.commit else { return Ok(()) };
        let snapshot = self.folder.join("snapshots").join(commit);
        match (&download.body, download.etag.as_deref().filter(|etag| is_plain_name(etag))) {
            // Only the hub's word on this commit says that it has no such file.
            (None, _) if download.commit.as_ref() != Some(commit) => return Ok(()),
            (None, _) => write(&self.folder.join(".no_exist").join(commit).join(file), b"")?,
            (Some(body), None) => write(&snapshot.join(file), body)?,
            (Some(body), Some(etag)) => {
                write(&self.folder.join("blobs").join(etag), body)?;
                let (link, up) = (snapshot.join(file), "../".repeat(2 + file.matches('/').count()));
                std::fs::create_dir_all(link.parent().expect("it is in the snapshot"))?;
                std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), link)?;
            }
        }
        let reference = self.folder.join("refs").join(&self.revision);
        if *commit != self.revision && !reference.exists() {
            write(&reference, commit.as_bytes())?;
        }
        Ok(())
    }
}

/// Writes by renaming, because other machines may be reading the same cache.
fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().expect("a cache file is in a folder");
    std::fs::create_dir_all(folder)?;
    let everyone = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let mut partial = tempfile::Builder::new().permissions(everyone).tempfile_in(folder)?;
    partial.write_all(bytes)?;
    partial.persist(path)?;
    Ok(())
}
