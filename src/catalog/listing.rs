//! Paths, folders and globs to a fixed list of files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::data_set;
use crate::error::{Result, fail};
use crate::format::megatron::{ListedFile, MANIFEST_NAME, Manifest, untrained};
use crate::format::names::{self, MegatronPair};
use crate::format::roles::{self, Role};
use crate::format::{self, DataFile, flat};
use crate::job::url::{Scheme, without_secrets};
use crate::job::{DataEntry, ExampleKeys, Format, View};
use crate::record::recipe::Recipe;
use crate::storage::glob::{self, Matches};
use crate::storage::{
    self, FolderEntry, Object, PathKind, Reach, Storage, Version, is_glob, is_hidden,
};

/// A source's files as they are now. None has been opened.
pub struct Listing {
    /// The source's name in messages.
    pub name: String,
    /// The files in byte order of their paths, each once.
    pub files: Vec<Arc<DataFile>>,
    /// Files in the given folders whose names say that they are not data.
    pub passed_over: Vec<PathBuf>,
    /// Paths that a glob might match, in folders that this user may not enter.
    pub forbidden: Vec<PathBuf>,
    /// The prepared folders that files were taken from.
    pub prepared: BTreeMap<PathBuf, Manifest>,
    /// Whether any file is at a URL.
    pub is_remote: bool,
    /// The storage in which the files were found.
    pub storage: Storage,
}

impl Listing {
    pub fn of(entries: &[DataEntry], storage: &Storage) -> Result<Self> {
        let (mut files, mut finder) =
            (Vec::new(), Finder { storage: storage.clone(), ..Finder::default() });
        storage.begin_listing(entries.iter().flat_map(|entry| &entry.path).map(String::as_str))?;
        for entry in entries {
            (finder.format, finder.text_key) = (entry.format, entry.text_key.as_str().into());
            finder.example_keys = entry.example_keys.clone().into();
            finder.recipe = Recipe::compile(&entry.recipe()?)?.into();
            for (at, pattern) in entry.path.iter().enumerate() {
                finder.view = entry.views.get(at).cloned().map(Arc::new);
                finder.find_for(entry, &storage::path_of(pattern))?;
                files.append(&mut finder.found);
            }
        }
        files.sort_by(|a, b| a.key().cmp(&b.key()));
        files.dedup_by(|a, b| a.key() == b.key());
        let Finder { mut passed_over, forbidden, prepared, .. } = finder;
        passed_over.retain(|path| !names::is_from_prepare(path));
        passed_over.sort();

        let mut paths = entries.iter().flat_map(|entry| &entry.path);
        let mut name = without_secrets(paths.next().expect("an entry has a path")).into_owned();
        if paths.next().is_some() {
            name += &format!(" and {} more", 1 + paths.count());
        }
        Ok(Self {
            name,
            is_remote: files.iter().any(|file| file.is_remote()),
            files: files.into_iter().map(Arc::new).collect(),
            passed_over,
            forbidden,
            prepared,
            storage: storage.clone(),
        })
    }

    /// Whether a glob would match `file`, or a folder above it, if that were there.
    pub fn would_take(pattern: &Path, file: &Path) -> bool {
        glob::would_match(&resolved(pattern), file)
    }

    /// Whether each of these files is in `later`, unchanged.
    pub fn is_part_of(&self, later: &Self) -> bool {
        // Both lists are sorted, so one walk through the later one finds them all.
        let mut others = later.files.iter();
        self.files.iter().all(|file| others.any(|other| other.is_same_as(file)))
    }

    pub fn versions(&self) -> impl Iterator<Item = &Version> + Clone {
        self.files.iter().flat_map(|file| file.with_companions()).map(|file| &file.version)
    }

    /// Two files that hold the same data, as one is a link to the other or a compressed copy beside
    /// it.
    pub fn twins(&self) -> Option<[&Path; 2]> {
        let (mut by_identity, mut by_name) = (BTreeMap::new(), BTreeMap::new());
        self.files.iter().filter(|file| file.size() > 0).find_map(|file| {
            // One file may be read twice on purpose, for two of its fields.
            let (path, keys) =
                (&*file.path, (&file.text_key, &file.example_keys, file.selection()));
            let plain = (path.parent(), names::uncompressed(path).file_name());
            let linked = by_identity.insert((file.version.identity(), keys), path);
            Some([linked.or(by_name.insert((plain, keys), path))?, path])
        })
    }

    /// The deepest folder that holds all of the files.
    pub fn common_folder(&self) -> &Path {
        common_folder(&self.files[0].path, &self.files[self.files.len() - 1].path)
    }
}

/// The deepest folder that holds all of a sorted list of files, given its first and its last.
pub fn common_folder<'a>(first: &'a Path, last: &Path) -> &'a Path {
    // A local file and a URL have no folder in common.
    first.ancestors().skip(1).find(|folder| last.starts_with(folder)).unwrap_or(Path::new(""))
}

#[derive(Default)]
struct Finder {
    storage: Storage,
    format: Format,
    text_key: Arc<str>,
    example_keys: Arc<ExampleKeys>,
    recipe: Arc<Recipe>,
    view: Option<Arc<View>>,
    found: Vec<DataFile>,
    passed_over: Vec<PathBuf>,
    forbidden: Vec<PathBuf>,
    prepared: BTreeMap<PathBuf, Manifest>,
}

impl Finder {
    fn find_for(&mut self, entry: &DataEntry, path: &Path) -> Result<()> {
        let is_on_hub = storage::location_of(path)
            .is_some_and(|it| it.scheme == Scheme::Hub && it.key.is_empty());
        let (config, split) = (entry.config.as_deref(), entry.split.as_deref());
        // Both sides of a holdout are cut from the training split.
        let split = split.filter(|_| entry.holdout.is_none());
        if !is_on_hub && config.is_none() && split.is_none() {
            self.find(path)?;
            if entry.holdout.is_some() {
                let others = data_set::beside_training(&self.storage, path)?;
                let others = self.found.extract_if(.., |file| others.contains(&file.path));
                self.passed_over.extend(others.map(|file| file.path.clone()));
            }
            return Ok(());
        }
        data_set::files(&self.storage, path, config, split)?
            .iter()
            .try_for_each(|file| self.take(file))
    }

    /// A path that exists is taken as it is, even if it has a glob's characters in its name.
    fn find(&mut self, pattern: &Path) -> Result<()> {
        let shown = pattern.display();
        // Megatron names a pair by what its two files have in common.
        let pair = pattern.with_added_extension("bin");
        if !self.storage.exists(pattern)? && self.storage.exists(&pair)? {
            self.take(&pair)?;
        } else if self.storage.exists(pattern)? || !is_glob(pattern.as_os_str()) {
            self.take(pattern)?;
            if self.found.is_empty() {
                fail!(
                    Data,
                    "the folder {shown} has no .jsonl, .json, .parquet, .arrow, .csv, .txt or .bin \
                     file; for files with other names, give a glob such as {shown}/*"
                );
            }
        } else {
            self.take_matches(pattern)?;
            if self.found.is_empty() {
                fail!(Data, "no file matches {shown}: check the folder and the pattern");
            }
        }
        Ok(())
    }

    fn take(&mut self, path: &Path) -> Result<()> {
        let kind = self.storage.look_up(path)?.ok_or_else(|| storage::missing(path))?;
        if kind == PathKind::Folder {
            return self.take_folder(path);
        }
        let file = match names::megatron_pair(&self.storage, path)? {
            Some(MegatronPair { tokens, index }) => self.describe_pair(&tokens, &index)?,
            None => self.describe(self.storage.object(resolved(path), kind)?.into()),
        };
        let find = |path: &Path| self.storage.find(resolved(path)).map(|file| file.map(Arc::new));
        let file = match flat::companions(&self.storage, path)? {
            Some(flat::Companions { index, loss }) => {
                DataFile { index: find(&index)?, untrained: find(&loss)?, ..file }
            }
            None => file,
        };
        self.found.push(file);
        Ok(())
    }

    fn describe_pair(&mut self, tokens: &Path, index: &Path) -> Result<DataFile> {
        let folder = resolved(tokens).parent().expect("paths are absolute").to_owned();
        self.note_manifest(&folder)?;
        let is_it = |listed: &ListedFile| tokens.ends_with(&listed.name);
        if self.prepared.get(&folder).is_some_and(|manifest| !manifest.files.iter().any(is_it)) {
            fail!(
                Data,
                "{} is not in its folder's {MANIFEST_NAME}: move it to another folder",
                tokens.display()
            );
        }
        let find = |path: &Path| self.storage.find(resolved(path)).map(|file| file.map(Arc::new));
        let require = |path: &Path| find(path)?.ok_or_else(|| storage::missing(path));
        let untrained = find(&tokens.with_extension(untrained::EXTENSION))?;
        Ok(DataFile { index: Some(require(index)?), untrained, ..self.describe(require(tokens)?) })
    }

    /// Refuses a prepared folder that is unfinished or lacks a file.
    fn note_manifest(&mut self, folder: &Path) -> Result<()> {
        if !self.prepared.contains_key(folder)
            && let Some(manifest) = Manifest::of_finished(&self.storage, folder)?
        {
            manifest
                .files
                .iter()
                .try_for_each(|listed| Manifest::check_file(&self.storage, folder, listed))?;
            self.prepared.insert(folder.to_owned(), manifest);
        }
        Ok(())
    }

    fn describe(&self, object: Arc<Object>) -> DataFile {
        let (text_key, example_keys) = (self.text_key.clone(), self.example_keys.clone());
        DataFile {
            object,
            format: self.format,
            text_key,
            example_keys,
            recipe: self.recipe.clone(),
            view: self.view.clone(),
            index: None,
            untrained: None,
        }
    }

    fn take_folder(&mut self, folder: &Path) -> Result<()> {
        let mut files = Vec::new();
        for entry in self.storage.list(folder, Reach::Tree, false)? {
            match entry {
                FolderEntry::Folder(path) => self.note_manifest(&path)?,
                FolderEntry::File(path) if format::is_beside_saved(&self.storage, &path)? => {
                    self.passed_over.push(path)
                }
                FolderEntry::File(path) => files.push((roles::role(&path), path)),
                FolderEntry::Missing(path) => refuse_if_data(&path)?,
            }
        }
        // Text files beside records are notes about them, unless text is what was asked for.
        let has = |wanted| files.iter().any(|(role, _)| *role == wanted);
        let wanted = match self.format {
            Format::Auto if !has(Role::Records) && !has(Role::Text) => Role::Tokens,
            Format::Auto if !has(Role::Records) => Role::Text,
            Format::Text | Format::Lines | Format::Paragraphs | Format::Ids if has(Role::Text) => {
                Role::Text
            }
            _ => Role::Records,
        };
        for (role, path) in files {
            let is_wanted = match self.format.token_bytes() {
                Some(_) => names::has_extension(&path, flat::EXTENSIONS),
                None => role == wanted || (role == Role::Records && names::may_be_plain(&path)),
            };
            if is_wanted { self.take(&path)? } else { self.passed_over.push(path) }
        }
        Ok(())
    }

    fn take_matches(&mut self, pattern: &Path) -> Result<()> {
        let is_named = !pattern.file_name().is_some_and(is_glob);
        let Matches { paths, missing, forbidden } = glob::matches(&self.storage, pattern)?;
        missing.iter().try_for_each(|path| refuse_if_data(path))?;
        self.forbidden.extend(forbidden);
        let asks_for_caches = format::is_cache_name(pattern);
        for path in paths {
            let is_note = (!is_named && roles::role(&path) == Role::Metadata)
                || (!asks_for_caches && format::is_beside_saved(&self.storage, &path)?);
            if is_note && self.storage.look_up(&path)? != Some(PathKind::Folder) {
                self.passed_over.push(path);
            } else {
                self.take(&path)?;
            }
        }
        Ok(())
    }
}

/// A link to nothing is harmless only if its name says that it was not data.
fn refuse_if_data(path: &Path) -> Result<()> {
    let is_data = matches!(roles::role(path), Role::Records | Role::Text);
    match path.file_name().is_some_and(is_hidden) || (path.extension().is_some() && !is_data) {
        true => Ok(()),
        false => Err(storage::missing(path)),
    }
}

/// Resolves `..`, so that two spellings of one file's path are equal. The file itself may be a link.
fn resolved(path: &Path) -> PathBuf {
    let climbs = path.components().any(|part| part == std::path::Component::ParentDir);
    match (path.parent().filter(|_| climbs).map(storage::resolve), path.file_name()) {
        (Some(Ok(folder)), Some(name)) => folder.join(name),
        _ => path.to_owned(),
    }
}
