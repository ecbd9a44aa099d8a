//! Paths, folders and globs to a fixed list of files.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::left_out::LeftOutFiles;
use super::search::{FoundFile, search};
use super::{splits, twins};
use crate::error::{Result, fail};
use crate::format::megatron::{ListedFile, MANIFEST_NAME, Manifest, origins, untrained};
use crate::format::names::{self, MegatronPair};
use crate::format::{DataFile, flat};
use crate::job::url::{Location, without_secrets};
use crate::job::{ALL_SPLITS, DataEntry, ExampleKeys, Format, View};
use crate::record::recipe::Recipe;
use crate::storage::{self, Object, Storage, Version, glob, open_each};

/// A source's files as they are now. None has been opened.
pub struct Listing {
    /// The source's name in messages.
    pub name: String,
    /// The files in byte order of their paths, each once.
    pub files: Vec<Arc<DataFile>>,
    /// The other files under the given paths, each with the rule that leaves it out.
    pub passed_over: LeftOutFiles,
    /// A held-out file that `data` names beside files for training, without `split="all"`.
    pub named_held_out: Option<PathBuf>,
    /// A file that is read once, though its two entries differ in `keep`, `exclude`, `fim_rate` or
    /// `loss_weight`.
    pub(super) steered_twice: Option<PathBuf>,
    /// Whether a folder or a glob may have brought in a copy of some data, unasked.
    pub may_have_copies: bool,
    /// Whether a card says how text files are cut, where releases 0.1 and 0.2 read them whole.
    is_cut_by_card: bool,
    /// Whether a web URL has lost escapes, which release 0.2 took as part of its name.
    has_lost_escapes: bool,
    /// The prepared folders that files were taken from.
    pub prepared: BTreeMap<PathBuf, Manifest>,
    /// Whether any file is at a URL.
    pub is_remote: bool,
    /// The storage in which the files were found.
    pub storage: Storage,
}

impl Listing {
    pub fn of(entries: &[DataEntry], storage: &Storage) -> Result<Self> {
        Ok(Self::of_each(&[entries], storage)?.remove(0))
    }

    /// A listing for each of `sources`. They are made side by side.
    pub fn of_each(sources: &[&[DataEntry]], storage: &Storage) -> Result<Vec<Self>> {
        let mut paths = sources.iter().copied().flatten().flat_map(|entry| &entry.path);
        storage.begin_listing(paths.clone().map(String::as_str))?;
        let is_remote = paths.any(|path| Location::of(path).is_some());
        open_each(sources, is_remote, |entries| Self::find(entries, storage))
    }

    fn find(entries: &[DataEntry], storage: &Storage) -> Result<Self> {
        let mut finder = Finder { storage: storage.clone(), ..Finder::default() };
        let (mut files, mut passed_over, mut named) = (Vec::new(), Vec::new(), Vec::new());
        let (mut has_searched, mut is_cut_by_card) = (false, false);
        for (index, entry) in entries.iter().enumerate() {
            finder.entry = index;
            finder.text_key = entry.text_key().into();
            finder.split_special_tokens = entry.split_special_tokens;
            finder.example_keys = entry.example_keys.clone().into();
            finder.recipe = Recipe::compile(&entry.recipe()?)?.into();
            for (at, pattern) in entry.path.iter().enumerate() {
                finder.view = entry.views.get(at).cloned().map(Arc::new);
                let mut note_manifest = |folder: &Path| finder.note_manifest(folder);
                let found = search(storage, entry, &storage::path_of(pattern), &mut note_manifest)?;
                has_searched |= !found.is_named;
                if found.is_named
                    && finder.view.is_none()
                    && entry.split.as_deref() != Some(ALL_SPLITS)
                {
                    named.push(found.files[0].path.clone());
                }
                passed_over.extend(found.left_out);
                for file in found.files {
                    is_cut_by_card |= file.format != entry.format;
                    files.push(finder.take(file)?);
                }
            }
        }
        files.sort_by(|a, b| a.key().cmp(&b.key()));
        let steered_twice = steered_twice(&files, entries);
        files.dedup_by(|a, b| a.key() == b.key());
        let keeps_duplicates = entries.iter().any(|entry| entry.keep_duplicates);
        if !keeps_duplicates {
            twins::drop_links(&mut files, &mut passed_over)?;
            twins::refuse_copies(&files, has_searched)?;
        }
        if !passed_over.is_empty() {
            // One path of `data` may take what another has left out.
            let taken = files.iter().flat_map(|file| file.with_companions());
            let taken = HashSet::<_>::from_iter(taken.map(|it| it.path.as_os_str()));
            passed_over.retain(|(path, _)| {
                !names::is_from_prepare(path) && !taken.contains(path.as_os_str())
            });
            passed_over.sort();
            passed_over.dedup_by(|a, b| a.0 == b.0);
        }
        let mut prepared = finder.prepared;
        if !prepared.is_empty() {
            let folders = BTreeSet::from_iter(files.iter().filter_map(|file| file.path.parent()));
            prepared.retain(|folder, _| folders.contains(&**folder));
        }
        let named = Vec::from_iter(named.iter().map(PathBuf::as_path));

        let mut paths = entries.iter().flat_map(|entry| &entry.path);
        let has_lost_escapes = paths.clone().any(|it| storage::path_of(it) != *without_secrets(it));
        let mut name = without_secrets(paths.next().expect("an entry has a path")).into_owned();
        if paths.next().is_some() {
            name += &format!(" and {} more", 1 + paths.count());
        }
        Ok(Self {
            name,
            is_remote: files.iter().any(|file| file.is_remote()),
            files: files.into_iter().map(Arc::new).collect(),
            passed_over,
            named_held_out: splits::held_out_beside_training(&named).map(Path::to_owned),
            may_have_copies: has_searched && !keeps_duplicates,
            is_cut_by_card,
            has_lost_escapes,
            steered_twice,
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

    /// The size of the ids of its remote prepared folders, which a job that needs them copies whole.
    pub fn remote_origins_bytes(&self) -> u64 {
        let remote = self.prepared.iter().filter(|(it, _)| storage::location_of(it).is_some());
        let files = remote.flat_map(|(_, manifest)| &manifest.files);
        files.filter(|file| file.name.ends_with(origins::EXTENSION)).map(|file| file.bytes).sum()
    }

    pub fn versions(&self) -> impl Iterator<Item = &Version> + Clone {
        self.files.iter().flat_map(|file| file.with_companions()).map(|file| &file.version)
    }

    /// The settings that would read what releases 0.1 and 0.2 read of these paths without them.
    pub fn former_meaning(&self) -> impl Iterator<Item = &'static str> {
        let of_files = self.passed_over.iter().filter_map(|(_, rule)| rule.former_meaning());
        let escapes = self.has_lost_escapes.then_some("#escaped at the end of each web URL");
        of_files.chain(self.is_cut_by_card.then_some("format=\"text\"")).chain(escapes)
    }

    /// The deepest folder that holds all of the files.
    pub fn common_folder(&self) -> &Path {
        common_folder(&self.files[0].path, &self.files[self.files.len() - 1].path)
    }
}

/// A file that two entries take, which differ in `keep`, `exclude` or `fim_rate`.
fn steered_twice(sorted: &[DataFile], entries: &[DataEntry]) -> Option<PathBuf> {
    let steering = |file: &DataFile| {
        let entry = &entries[file.entry];
        (&entry.keep, &entry.exclude, entry.fim_rate, &entry.loss_weight)
    };
    let are_rivals = |[a, b]: &&[DataFile; 2]| {
        a.entry != b.entry && a.key() == b.key() && steering(a) != steering(b)
    };
    sorted.array_windows().find(are_rivals).map(|[file, _]| file.path.clone())
}

/// The deepest folder that holds all of a sorted list of files, given its first and its last.
pub fn common_folder<'a>(first: &'a Path, last: &Path) -> &'a Path {
    // A local file and a URL have no folder in common.
    first.ancestors().skip(1).find(|folder| last.starts_with(folder)).unwrap_or(Path::new(""))
}

#[derive(Default)]
struct Finder {
    storage: Storage,
    entry: usize,
    format: Format,
    text_key: Arc<str>,
    example_keys: Arc<ExampleKeys>,
    recipe: Arc<Recipe>,
    split_special_tokens: Option<bool>,
    view: Option<Arc<View>>,
    prepared: BTreeMap<PathBuf, Manifest>,
}

impl Finder {
    fn take(&mut self, FoundFile { path, kind, format }: FoundFile) -> Result<DataFile> {
        let path = &*path;
        let kind = kind.map_or_else(|| self.storage.look_up(path), |kind| Ok(Some(kind)))?;
        let kind = kind.ok_or_else(|| storage::missing(path))?;
        self.format = format;
        let file = match names::megatron_pair(&self.storage, path)? {
            Some(MegatronPair { tokens, index }) => self.describe_pair(&tokens, &index)?,
            None => self.describe(self.storage.object(resolved(path), kind)?.into()),
        };
        let find = |path: &Path| self.storage.find(resolved(path)).map(|file| file.map(Arc::new));
        Ok(match flat::companions(&self.storage, path)? {
            Some(flat::Companions { index, loss }) => {
                DataFile { index: find(&index)?, untrained: find(&loss)?, ..file }
            }
            None => file,
        })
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
            entry: self.entry,
            format: self.format,
            text_key,
            example_keys,
            recipe: self.recipe.clone(),
            split_special_tokens: self.split_special_tokens,
            view: self.view.clone(),
            index: None,
            untrained: None,
        }
    }
}

/// Resolves `..`, so that two spellings of one file's path are equal. The file itself may be a link.
fn resolved(path: &Path) -> PathBuf {
    let climbs = memchr::memmem::find(path.as_os_str().as_encoded_bytes(), b"..").is_some()
        && path.components().any(|part| part == std::path::Component::ParentDir);
    match (path.parent().filter(|_| climbs).map(storage::resolve), path.file_name()) {
        (Some(Ok(folder)), Some(name)) => folder.join(name),
        _ => path.to_owned(),
    }
}
