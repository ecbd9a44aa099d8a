//! Files of a Hugging Face model, through the cache that the Python libraries use.
//!
//! The cache is believed first, so a cached tokenizer costs no request and cannot change between
//! the start of a run and its resume.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use http::Method;
use serde_json::Value;

use super::client::{Hub, HubClient};
use super::settings::{cache_folder, is_commit, is_plain_name, offline_variable};
use super::token::log_in;
use crate::error::{Error, Result, error, fail};
use crate::storage::local::read_small;
use crate::storage::network::{RequestFault, Tries};

/// A machine with no route to the hub must not wait out several time-outs.
const TRIES: Tries = Tries { most: 6, to_reach: 1 };

pub struct HubModel {
    hub: Arc<Hub>,
    name: String,
    revision: String,
    folder: PathBuf,
    /// The first file settles the commit, so that all files come from one commit.
    commit: Option<String>,
    /// Why no more requests are made.
    offline: Option<String>,
    /// Whether a file came from the cache, which means that an earlier download finished.
    was_cached: bool,
    unreached_files: Vec<String>,
}

struct Download {
    /// The body is `None` if there is no such file.
    body: Option<Vec<u8>>,
    commit: Option<String>,
    etag: Option<String>,
}

impl HubModel {
    /// Takes `owner/model`, with an optional `@branch`, `@tag` or `@commit`.
    pub fn named(hub: Arc<Hub>, spec: &str) -> Result<Self> {
        let (name, revision) = spec.split_once('@').unwrap_or((spec, "main"));
        if name.matches('/').count() > 1
            || !name.split('/').chain(revision.split('/')).all(is_plain_name)
        {
            fail!(Settings, "there is no such file or folder, and it is not a hub name");
        }
        let folder = cache_folder().join(format!("models--{}", name.replace('/', "--")));
        let commit = std::fs::read_to_string(folder.join("refs").join(revision)).ok();
        let commit = commit.as_deref().map_or(revision, str::trim);
        Ok(Self {
            name: name.to_owned(),
            revision: revision.to_owned(),
            commit: is_commit(commit).then(|| commit.to_owned()),
            folder,
            hub,
            offline: offline_variable().map(|variable| format!("{variable} is set")),
            was_cached: false,
            unreached_files: Vec::new(),
        })
    }

    /// A file's contents, or `None` if the model has no such file or the file is [`Self::unreached`].
    pub fn read(&mut self, file: &str) -> Result<Option<Vec<u8>>> {
        if let Some(commit) = &self.commit {
            let cached = self.snapshot().join(file);
            // A cache that cannot be entered is as good as empty.
            if cached.exists()
                && let Some(bytes) = read_small(&cached)?
            {
                self.was_cached = true;
                return Ok(Some(bytes));
            }
            if self.is_known_to_lack(commit, file) {
                return Ok(None);
            }
        }
        if self.offline.is_none() && self.was_cached {
            self.offline = self.hub.unreachable.get().cloned();
        }
        if self.offline.is_none() {
            let client = self.hub.client().map_err(|fault| error!(Settings, "{fault}"))?;
            // The headers come first, as in `huggingface_hub`: mirrors name the commit only there.
            match self.request(&client, Method::HEAD, file) {
                Ok(described) => return self.download(&client, file, described),
                Err(fault) => {
                    // A compute node often has a filled cache and no route to the hub.
                    let cause = why_no_answer(&fault).filter(|_| self.was_cached);
                    let cause = cause.ok_or_else(|| explain(&client, &fault))?;
                    let cause = format!("there is no answer from {}: {cause}", client.endpoint);
                    self.offline = Some(self.hub.unreachable.get_or_init(|| cause).clone());
                }
            }
        }
        self.unreached_files.push(file.to_owned());
        Ok(None)
    }

    /// The files that were asked for so far, of which it is not known whether they exist, and why not.
    pub fn unreached(&self) -> Option<(&[String], &str)> {
        Some((&self.unreached_files[..], self.offline.as_deref()?)).filter(|it| !it.0.is_empty())
    }

    /// The cache's folder for the files of this revision.
    pub fn snapshot(&self) -> PathBuf {
        self.folder.join("snapshots").join(self.commit.as_deref().unwrap_or_default())
    }

    /// The cache records single files that the hub lacked, and `hf download` saves a commit's list.
    fn is_known_to_lack(&self, commit: &str, file: &str) -> bool {
        let is_unlisted = || {
            let bytes = read_small(&self.folder.join(format!("trees/{commit}.json"))).ok()??;
            let tree = serde_json::from_slice::<Value>(&bytes)
                .ok()
                .filter(|it| it["format_version"] == 1)?;
            Some(!tree["files"].as_object()?.contains_key(file))
        };
        self.folder.join(".no_exist").join(commit).join(file).exists()
            || is_unlisted() == Some(true)
    }

    /// Why no file was found, unless the hub has the model and the model has none of those files.
    pub fn why_not_found(&self) -> Option<Error> {
        let folder = self.folder.display();
        match (&self.offline, &self.commit) {
            (Some(cause), _) if offline_variable().is_some() => {
                Some(error!(Settings, "it is not in {folder}, and {cause}"))
            }
            (Some(cause), _) => Some(error!(Network, "it is not in {folder}, and {cause}")),
            (None, Some(_)) => None,
            (None, None) => Some(error!(
                Settings,
                "there is no such file or folder, and the hub has no tokenizer of that name: check \
                 the spelling"
            )),
        }
    }

    fn path_of(&self, file: &str) -> String {
        let revision = self.commit.as_ref().unwrap_or(&self.revision).replace('/', "%2F");
        format!("{}/resolve/{revision}/{file}", self.name)
    }

    fn request(
        &self,
        client: &HubClient,
        method: Method,
        file: &str,
    ) -> Result<Download, RequestFault> {
        let (network, path) = (&self.hub.network, self.path_of(file));
        let try_once = || async {
            let found = client.file(method.clone(), &path, true).await?;
            let body = match found.body() {
                Err(fault) if fault.status() == Some(404) => None,
                body => Some(body?.into()),
            };
            Ok(Download { body, commit: found.commit, etag: found.etag })
        };
        network.block_on(network.retrying(TRIES, &false.into(), try_once))
    }

    /// Fetches a file whose headers have come, and caches it or its absence.
    fn download(
        &mut self,
        client: &HubClient,
        file: &str,
        mut download: Download,
    ) -> Result<Option<Vec<u8>>> {
        if download.body.is_some() {
            // The file is now known to exist, so no failure may pass for its absence.
            let Download { body, commit, etag } =
                self.request(client, Method::GET, file).map_err(|fault| explain(client, &fault))?;
            if body.is_none() {
                let (endpoint, path) = (&client.endpoint, self.path_of(file));
                fail!(Network, "{endpoint} lists {path} and then answers 404: try again later");
            }
            download =
                Download { body, commit: commit.or(download.commit), etag: etag.or(download.etag) };
        }
        if self.commit.is_none() {
            self.commit = download.commit.clone().filter(|commit| is_commit(commit));
        }
        // A cache that cannot be written costs a download next time, and nothing else.
        let _ = self.store(file, &download);
        Ok(download.body)
    }

    fn store(&self, file: &str, download: &Download) -> io::Result<()> {
        let Some(commit) = &self.commit else { return Ok(()) };
        let snapshot = self.snapshot();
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

/// The fault of the last try, if that got no answer at all.
fn why_no_answer(fault: &RequestFault) -> Option<&RequestFault> {
    match fault {
        RequestFault::Outage { last, .. } if last.response().is_none() => Some(last),
        RequestFault::Untrusted(_) => Some(fault),
        _ => None,
    }
}

/// Gives a failed download its kind and its next step.
fn explain(HubClient { endpoint, .. }: &HubClient, fault: &RequestFault) -> Error {
    match (fault, fault.status()) {
        (RequestFault::Outage { last, end }, _) => {
            let end = end.as_ref().map_or(String::new(), |end| format!(" {end}"));
            let cure = "check the network and try again later, or give a folder";
            error!(Network, "cannot download from {endpoint}: {last}{end}; {cure}{}", last.remark())
        }
        (_, Some(status @ (401 | 403))) => error!(
            Settings,
            "there is no such file or folder, and {endpoint} answers {status}: check the spelling; \
             if the model is private or gated, {}",
            log_in()
        ),
        _ => error!(Settings, "cannot download from {endpoint}: {fault}"),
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
