//! One path of `data` to the files that are read from it, and to those that are not.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::card::{self, CARD, Configuration};
use super::kinds;
use super::left_out::{LeftOutBy, LeftOutFiles};
use super::splits::{SplitNames, below, names_a_split};
use crate::error::{Result, fail};
use crate::format;
use crate::format::roles::{self, Role};
use crate::job::url::Scheme;
use crate::job::{ALL_SPLITS, DataEntry, Format, TRAIN_SPLIT};
use crate::storage::glob::{self, Matches};
use crate::storage::{self, FolderEntry, PathKind, Reach, Storage, is_glob};

const SPARK_ATTEMPTS: &str = "_temporary";
const DELTA_LOG: &str = "_delta_log";
const SAVED_SPLITS: &str = "dataset_dict.json";

pub struct FoundFile {
    pub path: PathBuf,
    /// What is at the path, if that has been looked up.
    pub kind: Option<PathKind>,
    /// The entry's format, or else the card's.
    pub format: Format,
}

/// What one path of `data` leads to.
#[derive(Default)]
pub struct SearchResult {
    pub files: Vec<FoundFile>,
    pub left_out: LeftOutFiles,
    /// Whether the path names one file, which the user has thus chosen.
    pub is_named: bool,
}

struct Search<'a> {
    storage: &'a Storage,
    entry: &'a DataEntry,
    check_folder: &'a mut dyn FnMut(&Path) -> Result<()>,
    /// The split to take, if a setting or the hub's default says so.
    split: Option<&'a str>,
    /// The given folder, or the part of a glob before its first wildcard.
    base: &'a Path,
    /// The files whose split is still to be told from their names.
    unsorted: Vec<FoundFile>,
    /// The folders of saved `DatasetDict`s.
    saved: Vec<PathBuf>,
    has_met_card: bool,
    findings: SearchResult,
}

/// A path that exists is taken as it is, even if it has a glob's characters in its name.
/// `check_folder` is called for each folder that is searched.
pub fn search(
    storage: &Storage,
    entry: &DataEntry,
    path: &Path,
    check_folder: &mut dyn FnMut(&Path) -> Result<()>,
) -> Result<SearchResult> {
    let shown = path.display();
    // Both sides of a holdout are cut from the training split.
    let split = entry.split.as_deref().filter(|_| entry.holdout.is_none());
    let (mut named, mut kind) = (path.to_owned(), storage.look_up(path)?);
    if kind.is_none() {
        // Megatron names a pair by what its two files have in common.
        named.add_extension("bin");
        kind = storage.look_up(&named)?;
    }
    let is_pattern = kind.is_none() && is_glob(path.as_os_str());
    if !is_pattern && kind.ok_or_else(|| storage::missing(path))? != PathKind::Folder {
        let has_config = entry.config.as_deref().is_some_and(card::needs_card);
        if has_config || split.is_some_and(|split| split != ALL_SPLITS) {
            fail!(
                Settings,
                "config and split choose among a folder's files, and {shown} is a file. \
                 To cut a split out of a file, set holdout, for training too"
            );
        }
        let files = vec![FoundFile { path: named, kind, format: entry.format }];
        return Ok(SearchResult { files, is_named: true, ..SearchResult::default() });
    }
    let is_base = |it: &&Path| !is_pattern || !is_glob(it.as_os_str()) || it.is_dir();
    let mut search = Search {
        storage,
        entry,
        check_folder,
        split,
        base: path.ancestors().find(is_base).unwrap_or(path),
        unsorted: Vec::new(),
        saved: Vec::new(),
        has_met_card: false,
        findings: SearchResult::default(),
    };
    if is_pattern {
        search.take_matches(path)?
    } else {
        search.take_folder(path)?
    }
    if let Some(config) = entry.config.as_deref().filter(|it| card::needs_card(it))
        && !search.has_met_card
    {
        fail!(
            Settings,
            "{shown} has no configuration {config:?}, as no {CARD} there lists any: leave \
             config out, or give the path of a folder in it"
        );
    }
    let files = std::mem::take(&mut search.unsorted);
    search.take_split(path, search.base, files)?;
    match (search.findings.files.is_empty(), is_pattern) {
        (false, _) => Ok(search.findings),
        (true, true) => fail!(Data, "no file matches {shown}: check the folder and the pattern"),
        (true, false) => fail!(
            Data,
            "the folder {shown} has no .jsonl, .json, .parquet, .arrow, .csv, .txt or .bin \
             file; for files with other names, give a glob such as {shown}/*"
        ),
    }
}

fn is_data_set_on_hub(path: &Path) -> bool {
    storage::location_of(path).is_some_and(|it| it.scheme == Scheme::Hub && it.key.is_empty())
}

/// Whether a folder of this name lies between `base` and `path`.
fn lies_in(base: &Path, path: &Path, name: &str) -> bool {
    let may_have_it = memchr::memmem::find(path.as_os_str().as_encoded_bytes(), b"/_").is_some();
    may_have_it && below(base, path).iter().any(|part| part == OsStr::new(name))
}

impl Search<'_> {
    fn take_folder(&mut self, folder: &Path) -> Result<()> {
        let (is_on_hub, config) = (is_data_set_on_hub(folder), self.entry.config.as_deref());
        if is_on_hub || config.is_some_and(card::needs_card) {
            card::refuse_script(self.storage, folder)?;
        }
        // The hub rations requests, so only what the card chooses is listed there.
        let listed = if is_on_hub { None } else { Some(self.walk(folder)?) };
        // On the hub, only a data set's own README is a card.
        let has_cards =
            is_on_hub || storage::location_of(folder).is_none_or(|it| it.scheme != Scheme::Hub);
        if has_cards && let Some(config) = Configuration::read(self.storage, folder, config)? {
            return self.take_data_set(folder, &config, listed);
        }
        let mut files = listed.map_or_else(|| self.walk(folder), Ok)?;
        let cards = files.iter().filter(|file| file.file_name().is_some_and(|it| it == CARD));
        let mut inner: Vec<_> = cards.filter_map(|it| Some(it.parent()?.to_owned())).collect();
        inner.sort();
        let mut outer = None;
        for root in inner.iter().filter(|root| has_cards && !is_on_hub && *root != folder) {
            if !outer.is_some_and(|outer| root.starts_with(outer))
                && let Some(config) = Configuration::read(self.storage, root, config)?
            {
                let own = files.extract_if(.., |file| file.starts_with(root)).collect();
                self.take_data_set(root, &config, Some(own))?;
                outer = Some(root);
            }
        }
        let data = self.data_among(folder, files)?;
        self.unsorted.extend(data);
        Ok(())
    }

    /// Takes what a card chooses. `listed` are all the files in `root`, if they have been listed.
    fn take_data_set(
        &mut self,
        root: &Path,
        config: &Configuration,
        listed: Option<Vec<PathBuf>>,
    ) -> Result<()> {
        self.has_met_card = true;
        let patterns = config.patterns(self.split)?;
        let mut files = match (listed, &patterns) {
            (Some(listed), _) => listed,
            (None, None) => self.walk(&config.base)?,
            (None, Some(patterns)) => {
                let mut files = Vec::new();
                for pattern in patterns.iter().filter(|it| it.glob.is_some()) {
                    if self.storage.look_up(&pattern.start)? == Some(PathKind::Folder) {
                        files.extend(self.walk(&pattern.start)?);
                    }
                }
                files.sort();
                files.dedup();
                files
            }
        };
        // A file that the card names is data whatever it is called, and must be there.
        let named = patterns.iter().flatten().filter(|it| it.glob.is_none());
        let named: BTreeSet<_> = named.map(|it| it.start.clone()).collect();
        files.retain(|file| !named.contains(file));
        let is_chosen = |file: &Path| match &patterns {
            Some(patterns) => patterns.iter().any(|it| it.glob.is_some() && it.matches(file)),
            None => file.starts_with(&config.base),
        };
        let others = files.extract_if(.., |file| !is_chosen(file)).map(|file| {
            let is_data =
                !matches!(roles::role(&file), Role::Metadata | Role::NoText | Role::Program);
            (file, if is_data { LeftOutBy::Card } else { LeftOutBy::Name })
        });
        self.findings.left_out.extend(others);

        let mut data = self.data_among(root, files)?;
        for path in named {
            match self.storage.look_up(&path)?.ok_or_else(|| storage::missing(&path))? {
                PathKind::Folder => fail!(
                    Data,
                    "the card names the folder {}, where it must name files: give that as data",
                    path.display()
                ),
                kind => data.push(FoundFile { path, kind: Some(kind), format: self.entry.format }),
            }
        }
        for file in data.iter_mut().filter(|file| file.format == Format::Auto) {
            if roles::role(&file.path) == Role::Text {
                file.format = config.text_format;
            }
        }
        if data.is_empty() {
            fail!(
                Data,
                "{} has no file that batchring reads for the split {:?} of its card: set config to \
                 one whose files are there, or to \"none\" to disregard the card",
                root.display(),
                self.split.unwrap_or(TRAIN_SPLIT)
            );
        }
        let start = self.findings.files.len();
        match patterns {
            Some(_) => self.findings.files.extend(data),
            None => self.take_split(root, &config.base, data)?,
        }
        // Most cards call their only split "train", also in a folder that is named `eval`.
        if names_a_split(below(self.base, root)) {
            self.unsorted.extend(self.findings.files.drain(start..));
        }
        Ok(())
    }

    /// A glob takes what it matches, whatever that is called, and no card has a say in that.
    fn take_matches(&mut self, pattern: &Path) -> Result<()> {
        let is_named = !pattern.file_name().is_some_and(is_glob);
        let Matches { paths, missing, forbidden } = glob::matches(self.storage, pattern)?;
        missing.iter().try_for_each(|it| kinds::refuse_if_data_is_missing(self.storage, it))?;
        if let Some(path) = forbidden.iter().find(|path| !path.iter().any(|it| it == "lost+found"))
        {
            fail!(
                Data,
                "{} may be data, and this user may not look there: correct the permissions, or \
                 give data a glob that does not reach it",
                path.display()
            );
        }
        let (asks_for_caches, mut outer) = (format::is_cache_name(pattern), None::<PathBuf>);
        let mut roles_met = Vec::new();
        for path in paths {
            // `**` matches a folder, and then each folder in it.
            if outer.as_ref().is_some_and(|outer| path.starts_with(outer)) {
                continue;
            }
            let kind = self.storage.look_up(&path)?;
            if kind == Some(PathKind::Folder) {
                self.take_folder(&path)?;
                outer = Some(path);
                continue;
            }
            let role = roles::role(&path);
            if !roles_met.contains(&role) {
                roles_met.push(role);
            }
            let is_note = (!is_named && role == Role::Metadata)
                || (!asks_for_caches && format::is_beside_saved(self.storage, &path)?);
            if is_note {
                self.findings.left_out.push((path, LeftOutBy::Name));
            } else if self.is_attempt(&path) {
                self.findings.left_out.push((path, LeftOutBy::Attempt));
            } else {
                self.unsorted.push(FoundFile { path, kind, format: self.entry.format });
            }
        }
        self.refuse_matches_in_delta_table()?;
        if self.entry.format == Format::Auto && (roles_met.len() > 1 || outer.is_some()) {
            kinds::refuse_mixed(self.unsorted.iter().map(|it| (roles::role(&it.path), &*it.path)))?;
        }
        Ok(())
    }

    /// The log lies beside a table's files, or above the folders of its partitions.
    fn refuse_matches_in_delta_table(&self) -> Result<()> {
        let paths = self.unsorted.iter().filter(|it| it.kind.is_some()).map(|it| &it.path);
        let tables = paths.filter(|it| it.as_os_str().as_encoded_bytes().ends_with(b".parquet"));
        let mut folders = Vec::from_iter(tables.filter_map(|it| Some(it.parent()?.as_os_str())));
        folders.dedup();
        let is_partition =
            |it: &Path| it.file_name().is_some_and(|it| it.as_encoded_bytes().contains(&b'='));
        let table_of = |folder| Path::new(folder).ancestors().find(|it| !is_partition(it));
        for table in BTreeSet::from_iter(folders.into_iter().filter_map(table_of)) {
            if self.storage.exists(&table.join(DELTA_LOG))? {
                return refuse_delta_table(table);
            }
        }
        Ok(())
    }

    /// The files in `folder`, at any depth, but for the leavings of tools.
    fn walk(&mut self, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for entry in self.storage.list(folder, Reach::Tree, false)? {
            let path = match entry {
                FolderEntry::Folder(path) if path.ends_with(DELTA_LOG) => {
                    return refuse_delta_table(path.parent().unwrap_or(&path));
                }
                FolderEntry::Folder(path) => {
                    (self.check_folder)(&path)?;
                    continue;
                }
                FolderEntry::Missing(path) if path.file_name().is_some_and(storage::is_hidden) => {
                    continue;
                }
                // A link to nothing is an error once it is taken.
                FolderEntry::File(path) | FolderEntry::Missing(path) => path,
            };
            if path.as_os_str().as_encoded_bytes().ends_with(SAVED_SPLITS.as_bytes()) {
                self.saved.extend(path.parent().map(Path::to_owned));
            }
            if self.is_attempt(&path) {
                self.findings.left_out.push((path, LeftOutBy::Attempt));
            } else if lies_in(self.base, &path, "_spark_metadata")
                || format::is_beside_saved(self.storage, &path)?
            {
                self.findings.left_out.push((path, LeftOutBy::Name));
            } else {
                files.push(path);
            }
        }
        Ok(files)
    }

    fn is_attempt(&self, path: &Path) -> bool {
        !self.entry.keep_duplicates && lies_in(self.base, path, SPARK_ATTEMPTS)
    }

    fn data_among(&mut self, folder: &Path, files: Vec<PathBuf>) -> Result<Vec<FoundFile>> {
        let format = self.entry.format;
        let left_out = &mut self.findings.left_out;
        let data = kinds::data_among(self.storage, folder, files, format, left_out)?;
        Ok(data.into_iter().map(|path| FoundFile { path, kind: None, format }).collect())
    }

    /// Takes those of `files` whose names, below `base`, put them in the wanted split.
    fn take_split(&mut self, shown: &Path, base: &Path, files: Vec<FoundFile>) -> Result<()> {
        let paths = files.iter().map(|file| &*file.path).collect();
        let layout = SplitNames { shown, base, files: paths, saved: &self.saved };
        let mut taken = layout.choose(self.split);
        // Files that are all held out were asked for by their folder, but not by a data set's name.
        if self.split.is_none() && taken.is_ok() && is_data_set_on_hub(shown) {
            taken = layout.choose(Some(TRAIN_SPLIT));
        }
        // With a holdout, `split` names a side, so it cannot settle a doubt about the files.
        if self.entry.holdout.is_some() && taken.is_err() {
            taken = layout.choose(Some(TRAIN_SPLIT));
        }
        for (file, is_taken) in files.into_iter().zip(taken?) {
            match is_taken {
                true => self.findings.files.push(file),
                false => self.findings.left_out.push((file.path, LeftOutBy::Split)),
            }
        }
        Ok(())
    }
}

fn refuse_delta_table<T>(table: &Path) -> Result<T> {
    fail!(
        Data,
        "{} is a Delta table, whose folder also holds the files of its earlier versions: set data \
         to the list of its present files, as `DeltaTable(path).file_uris()` gives it",
        table.display()
    )
}
