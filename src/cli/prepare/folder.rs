//! The output folder, from the first shard's start to the manifest.
//!
//! Shards share nothing but this folder, and any may be killed at any moment. So every step is
//! atomic and may be done twice, and readers refuse the folder until its manifest is there.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::disk::{cannot_write, read_json, replace_json, sync_folder, write_json};
use super::part::PartFiles;
use crate::blocks::Corpus;
use crate::error::{Error, Result, error, fail};
use crate::format::megatron::{
    ListedFile, MANIFEST_NAME, MANIFEST_VERSION, Manifest, WORK_FOLDER, origins,
};
use crate::job::{Job, StreamVersion};
use crate::ledger::Counts;
use crate::record::Release;
use crate::storage::Storage;
use crate::text::digest;

const AGREEMENT_NAME: &str = "plan.json";

/// What all shards must agree on.
#[derive(Serialize, Deserialize)]
pub struct Agreement {
    /// The stream version, in which the checkpoints number their blocks.
    version: u32,
    input: String,
    /// The input's digest in releases up to 0.2, for which `split_special_tokens` was false by default.
    #[serde(skip)]
    former_input: String,
    shards: u32,
    /// The release whose reading of records the work was begun in. Release 0.2 did not say.
    #[serde(default)]
    reading: Option<String>,
}

pub enum Opened {
    Finished(Box<Manifest>),
    Unfinished(Folder),
}

pub struct Folder {
    out: PathBuf,
    work: PathBuf,
    agreement: Agreement,
    /// The shard that this process writes. Its number keeps the processes' temporary files apart.
    shard: u32,
    /// The reading that the work was begun in.
    pub reading: Release,
}

impl Agreement {
    pub fn new(input: String, job: &Job, shards: u32) -> Self {
        // Fingerprints do not tell false from no value, as they were the same.
        let is_false = job.data.iter().map(|entry| entry.split_special_tokens == Some(false));
        let with_values =
            || digest([input.clone(), format!("{:?}", Vec::from_iter(is_false.clone()))]);
        Self {
            version: StreamVersion::NEWEST.number(),
            input: if is_false.clone().any(|it| it) { with_values() } else { input.clone() },
            former_input: input,
            shards,
            reading: Some(Release::NEWEST.name().into()),
        }
    }

    /// Whether work that has this `input`, and was done in that `reading`, is the same work.
    fn has_input(&self, input: &str, reading: Option<&str>) -> bool {
        let is_older =
            reading.is_none_or(|it| Release::named(it).is_some_and(|it| it < Release::V0_3));
        input == self.input || (is_older && input == self.former_input)
    }
}

/// What is in a folder and not hidden. The folder is made if need be.
pub fn contents(out: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::create_dir_all(out).and_then(|()| fs::read_dir(out)).map_err(cannot_write(out))?;
    let is_data = |name: &[u8]| !name.starts_with(b".") && name != b"lost+found";
    let entries = entries.flatten().filter(|entry| is_data(entry.file_name().as_encoded_bytes()));
    Ok(entries.map(|entry| entry.path()).collect())
}

pub fn has_other_files(out: &Path) -> Error {
    error!(Settings, "{} has other files in it: give --out a new folder", out.display())
}

impl Folder {
    /// Whether `out` is a prepared folder, finished or not.
    pub fn is_at(out: &Path) -> bool {
        out.join(WORK_FOLDER).join(AGREEMENT_NAME).exists() || out.join(MANIFEST_NAME).exists()
    }

    pub fn open(out: &Path, agreement: Agreement, shard: u32) -> Result<Opened> {
        let (work, reading) = (out.join(WORK_FOLDER), Release::NEWEST);
        let folder = Self { out: out.to_owned(), work, agreement, shard, reading };
        // The files are listed first, because another shard may write the manifest at any time.
        let contents = contents(out)?;
        let is_foreign = contents.iter().any(|path| path.is_dir() || !folder.work.exists());
        if let Some(manifest) = folder.finished()? {
            return Ok(Opened::Finished(manifest.into()));
        }
        if is_foreign {
            return Err(has_other_files(out));
        }
        Ok(Opened::Unfinished(Self { reading: folder.agree()?, ..folder }))
    }

    pub fn part_files(&self, shard: u32) -> PartFiles {
        PartFiles(self.work.join(format!("part-{shard:05}")))
    }

    /// Completes the folder if every shard is done, and gives the counts of all.
    pub fn finish(&self, corpus: &Corpus, may_be_empty: bool) -> Result<Option<Counts>> {
        let outcome = self.publish(corpus, may_be_empty);
        // If two shards end together, one may fail because the other has removed the work folder.
        self.finished()?.map_or(outcome.map(|()| None), |manifest| Ok(Some(manifest.counts)))
    }

    /// Removes the work folder. A failure does no harm, since readers ignore it beside a manifest.
    pub fn discard(&self) {
        let _ = fs::remove_dir_all(&self.work);
    }

    fn finished(&self) -> Result<Option<Manifest>> {
        let storage = &Storage::default();
        let Some(manifest) = Manifest::read(storage, &self.out)? else { return Ok(None) };
        if !self.agreement.has_input(&manifest.input, manifest.reading.as_deref()) {
            // The digest has the chat template only if examples were found, and 0.1 found fewer.
            let how = match manifest.reading {
                Some(_) => "was prepared",
                None => "was prepared by a release that misread the data, or",
            };
            return Err(self.made_otherwise(how));
        }
        manifest
            .files
            .iter()
            .try_for_each(|listed| Manifest::check_file(storage, &self.out, listed))?;
        self.discard();
        Ok(Some(manifest))
    }

    /// Returns the reading that the work was begun in.
    fn agree(&self) -> Result<Release> {
        let path = self.work.join(AGREEMENT_NAME);
        if !path.exists() {
            fs::create_dir_all(&self.work).map_err(cannot_write(&self.work))?;
            let draft = self.draft();
            write_json(&draft, &self.agreement)?;
            // A link fails if another shard was first. Not every file system has links.
            match fs::hard_link(&draft, &path) {
                Err(cause) if cause.kind() != ErrorKind::AlreadyExists => fs::rename(&draft, &path),
                _ => fs::remove_file(&draft),
            }
            .map_err(cannot_write(&path))?;
        }
        let ours = &self.agreement;
        match read_json::<Agreement>(&path)? {
            Some(Agreement { version, input, shards, reading, .. })
                if (version, shards) == (ours.version, ours.shards)
                    && ours.has_input(&input, reading.as_deref()) =>
            {
                let reading = reading.as_deref().map_or(Some(Release::V0_2), Release::named);
                reading.ok_or_else(|| {
                    error!(
                        Settings,
                        "{} was begun by a later release: upgrade batchring",
                        self.out.display()
                    )
                })
            }
            Some(Agreement { version, .. }) if version == StreamVersion::FIRST.number() => fail!(
                Settings,
                "{} was begun in stream version 1, which read some records otherwise: remove it and prepare \
 the data again, or give --out a new folder",
                self.out.display()
            ),
            Some(Agreement { shards, .. }) if shards != self.agreement.shards => fail!(
                Settings,
                "{} was begun in {shards} shards: go on with --shard I/{shards}, or remove it",
                self.out.display()
            ),
            _ => Err(self.made_otherwise("was begun")),
        }
    }

    fn publish(&self, corpus: &Corpus, may_be_empty: bool) -> Result<()> {
        let (mut counts, mut files) = (Counts::default(), Vec::new());
        for shard in 0..self.agreement.shards {
            let part = self.part_files(shard);
            let Some(done) = part.checkpoint()?.filter(|last| last.is_done) else { return Ok(()) };
            counts += done.counts;
            // A split without documents still needs a file, or jobs would not find it.
            let is_last = shard + 1 == self.agreement.shards;
            files.extend(part.results(&done, is_last && counts.documents == 0));
        }
        if counts.documents == 0 && !may_be_empty {
            self.discard();
            let input = corpus.sources[0].name();
            if let Some(cause) = counts.left_out_cause() {
                fail!(Data, "{input} gives no tokens: {cause}");
            }
            let Counts { bad_records, empty_documents, .. } = counts;
            fail!(
                Data,
                "{input} gives no tokens: it has {bad_records} bad records and {empty_documents} \
                 empty ones, which `batchring inspect` explains"
            );
        }
        let raw_files = corpus.sources[0].listing.files.iter().map(|it| it.path.to_string_lossy());
        files.push(self.work.join(origins::LIST_NAME));
        replace_json(&files[files.len() - 1], &self.draft(), &Vec::from_iter(raw_files))?;
        let manifest = Manifest {
            version: MANIFEST_VERSION,
            input: self.agreement.input.clone(),
            reading: Some(self.reading.name().into()),
            tokenizer: corpus.tokenizer.vocabulary().cloned(),
            examples: corpus.has_examples,
            has_id_key: corpus.job.data.iter().any(|entry| entry.id_key.is_some())
                || corpus.sources[0].listing.prepared.values().any(|it| it.has_id_key),
            counts,
            files: files.iter().map(|file| self.move_out(file)).collect::<Result<_>>()?,
        };
        sync_folder(&self.out);
        replace_json(&self.out.join(MANIFEST_NAME), &self.draft(), &manifest)
    }

    fn move_out(&self, file: &Path) -> Result<ListedFile> {
        let name = file.file_name().expect("a part has a name").to_string_lossy().into_owned();
        let target = self.out.join(&name);
        let moved = match fs::rename(file, &target) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
            _ => target.metadata(),
        };
        Ok(ListedFile { name, bytes: moved.map_err(cannot_write(&target))?.len() })
    }

    fn draft(&self) -> PathBuf {
        self.work.join(format!("draft-{}-{}", self.shard, std::process::id()))
    }

    fn made_otherwise(&self, how: &str) -> Error {
        error!(
            Settings,
            "{} {how} from other files or with another tokenizer, recipe or exclude, or the files \
             have changed: remove it, or give --out a new folder",
            self.out.display()
        )
    }
}
