//! Paths, folders and globs to a fixed list of files.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use globset::{GlobBuilder, GlobMatcher};
use walkdir::WalkDir;

use crate::error::{Result, error, fail};
use crate::format::megatron::UNTRAINED_EXTENSION;
use crate::format::megatron::manifest::{ListedFile, MANIFEST_NAME, Manifest};
use crate::format::names::{self, Role, is_hidden};
use crate::job::{DataEntry, ExampleKeys, Format};
use crate::storage::file::{DataFile, unreadable};

/// A source's files as they are now. None has been opened.
pub struct Listing {
    /// What to call the source in a message.
    pub name: String,
    /// In byte order of path, each once.
    pub files: Vec<Arc<DataFile>>,
    /// Files in the given folders whose names say that they are not data.
    pub passed_over: Vec<PathBuf>,
    /// The prepared folders that files were taken from.
    pub prepared: BTreeMap<PathBuf, Manifest>,
}

impl Listing {
    pub fn of(entries: &[DataEntry]) -> Result<Self> {
        let (mut files, mut finder) = (Vec::new(), Finder::default());
        for entry in entries {
            (finder.format, finder.text_key) = (entry.format, entry.text_key.as_str().into());
            finder.example_keys = entry.example_keys.clone().into();
            for pattern in &entry.path {
                finder.find(Path::new(pattern))?;
                files.append(&mut finder.found);
            }
        }
        fn order(file: &DataFile) -> (&OsStr, &str, Format, &ExampleKeys) {
            (file.path.as_os_str(), &file.text_key, file.format, &file.example_keys)
        }
        files.sort_by(|a, b| order(a).cmp(&order(b)));
        files.dedup();
        let Finder { mut passed_over, prepared, .. } = finder;
        passed_over.retain(|path| !names::is_from_prepare(path));
        passed_over.sort();

        let mut paths = entries.iter().flat_map(|entry| &entry.path);
        let mut name = paths.next().expect("an entry has a path").clone();
        if paths.next().is_some() {
            name += &format!(" and {} more", 1 + paths.count());
        }
        Ok(Self { name, files: files.into_iter().map(Arc::new).collect(), passed_over, prepared })
    }

    /// Whether a glob would match `file`, or a folder above it, if that were there.
    pub fn would_take(pattern: &Path, file: &Path) -> bool {
        let glob =
            GlobBuilder::new(&tidy(pattern).to_string_lossy()).literal_separator(true).build();
        let Ok(glob) = glob.map(|glob| glob.compile_matcher()) else { return false };
        file.ancestors().any(|path| glob.is_match(path) && !path.file_name().is_some_and(is_hidden))
    }

    /// Whether each of its files is in `other`, unchanged.
    pub fn is_part_of(&self, other: &Self) -> bool {
        // Both lists are sorted, so one walk through the other finds them all.
        let mut others = other.files.iter();
        self.files.iter().all(|file| others.any(|other| other == file))
    }

    /// Two files that are one, through a link or as a compressed copy beside it.
    pub fn twins(&self) -> Option<[&Path; 2]> {
        let mut seen = BTreeMap::new();
        self.files.iter().find_map(|file| {
            let real = fs::canonicalize(&file.path).ok()?;
            let plain = real.with_file_name(names::uncompressed(&real).file_name()?);
            Some([seen.insert((plain, &file.text_key), &*file.path)?, &file.path])
        })
    }

    /// The deepest folder that holds all of the files.
    pub fn common_folder(&self) -> &Path {
        let (first, last) = (&self.files[0].path, &self.files[self.files.len() - 1].path);
        let holds_both = |folder: &&Path| last.starts_with(folder);
        first.ancestors().skip(1).find(holds_both).expect("paths are absolute")
    }
}

#[derive(Default)]
struct Finder {
    format: Format,
    text_key: Arc<str>,
    example_keys: Arc<ExampleKeys>,
    found: Vec<DataFile>,
    passed_over: Vec<PathBuf>,
    prepared: BTreeMap<PathBuf, Manifest>,
}

impl Finder {
    /// A path that exists is taken as it is, even if it has a glob's characters in its name.
    fn find(&mut self, pattern: &Path) -> Result<()> {
        let shown = pattern.display();
        // Megatron names a pair by what its two files have in common.
        let pair = pattern.with_added_extension("bin");
        if !pattern.exists() && pair.exists() {
            self.take(&pair)?;
        } else if pattern.exists() || !is_glob(pattern.as_os_str()) {
            self.take(pattern)?;
            if self.found.is_empty() {
                fail!(
                    Data,
                    "the folder {shown} has no .jsonl, .json, .parquet, .txt or .bin file; \
                     for files with other names, give a glob such as {shown}/*"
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
        let metadata = fs::metadata(path).map_err(|cause| unreadable(path, cause))?;
        if metadata.is_dir() {
            return self.take_folder(path);
        }
        let file = match names::megatron_pair(path) {
            Some([tokens, index]) => self.describe_pair(&tokens, &index)?,
            None => self.describe(path, Ok(metadata))?,
        };
        self.found.push(file);
        Ok(())
    }

    fn describe_pair(&mut self, tokens: &Path, index: &Path) -> Result<DataFile> {
        let folder = tidy(tokens).parent().expect("paths are absolute").to_owned();
        self.note_manifest(&folder)?;
        let is_it = |listed: &ListedFile| tokens.ends_with(&listed.name);
        if self.prepared.get(&folder).is_some_and(|manifest| !manifest.files.iter().any(is_it)) {
            fail!(
                Data,
                "{} is not in its folder's {MANIFEST_NAME}: move it to another folder",
                tokens.display()
            );
        }
        let describe = |path: &Path| self.describe(path, fs::metadata(path));
        let mask = Some(tokens.with_extension(UNTRAINED_EXTENSION)).filter(|at| at.exists());
        let untrained = mask.as_deref().map(describe).transpose()?.map(Arc::new);
        Ok(DataFile { index: Some(Arc::new(describe(index)?)), untrained, ..describe(tokens)? })
    }

    /// Refuses a prepared folder that is unfinished or lacks a file.
    fn note_manifest(&mut self, folder: &Path) -> Result<()> {
        if !self.prepared.contains_key(folder)
            && let Some(manifest) = Manifest::of_finished(folder)?
        {
            manifest.files.iter().try_for_each(|listed| Manifest::check_file(folder, listed))?;
            self.prepared.insert(folder.to_owned(), manifest);
        }
        Ok(())
    }

    fn describe(&self, path: &Path, metadata: io::Result<fs::Metadata>) -> Result<DataFile> {
        let metadata = metadata.map_err(|cause| unreadable(path, cause))?;
        if !metadata.is_file() {
            fail!(Data, "{} is a pipe or a device; save its data to a file", path.display());
        }
        let file = DataFile::new(tidy(path), &metadata, self.format, self.text_key.clone());
        Ok(DataFile { example_keys: self.example_keys.clone(), ..file })
    }

    fn take_folder(&mut self, folder: &Path) -> Result<()> {
        let mut files = Vec::new();
        let walk = WalkDir::new(folder).follow_links(true).into_iter();
        for entry in walk.filter_entry(|at| at.depth() == 0 || !is_hidden(at.file_name())) {
            match entry {
                Ok(entry) if entry.file_type().is_dir() => self.note_manifest(entry.path())?,
                Ok(entry) => files.push((names::role(entry.path()), entry.into_path())),
                Err(cause) if is_harmless(&cause) => {}
                Err(cause) => fail!(Data, "cannot list {}: {cause}", folder.display()),
            }
        }
        // Text files beside records are notes about them, unless text is what was asked for.
        let has = |wanted| files.iter().any(|(role, _)| *role == wanted);
        let wanted = match self.format {
            Format::Auto if !has(Role::Records) => Role::Text,
            Format::Text | Format::Lines | Format::Paragraphs | Format::Ids if has(Role::Text) => {
                Role::Text
            }
            _ => Role::Records,
        };
        for (role, path) in files {
            let is_wanted = role == wanted || (role == Role::Records && names::may_be_plain(&path));
            if is_wanted { self.take(&path)? } else { self.passed_over.push(path) }
        }
        Ok(())
    }

    /// Matches one level at a time, so that only folders which can hold a match are opened.
    fn take_matches(&mut self, pattern: &Path) -> Result<()> {
        let root = pattern.ancestors().find(|folder| folder.is_dir()).expect("/ is a folder");
        let mut matches = vec![root.to_owned()];
        for part in pattern.strip_prefix(root).expect("the root is an ancestor") {
            let folders = std::mem::take(&mut matches).into_iter().filter(|path| path.is_dir());
            for folder in folders {
                matches.extend(match_level(&folder, part)?);
            }
        }
        let is_named = !pattern.file_name().is_some_and(is_glob);
        for path in matches {
            if !is_named && names::role(&path) == Role::Metadata && !path.is_dir() {
                self.passed_over.push(path);
            } else {
                self.take(&path)?;
            }
        }
        Ok(())
    }
}

fn match_level(folder: &Path, part: &OsStr) -> Result<Vec<PathBuf>> {
    let literal = folder.join(part);
    if literal.exists() {
        return Ok(vec![literal]);
    }
    if !is_glob(part) {
        return Ok(Vec::new());
    }
    let (recursive, matcher) = (part == "**", matcher(part)?);
    let walk = WalkDir::new(folder);
    let walk = if recursive { walk.follow_links(true) } else { walk.min_depth(1).max_depth(1) };
    // As in a shell, only a pattern that starts with a dot matches hidden names.
    let visible = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || is_hidden(part) || !is_hidden(entry.file_name())
    };
    let mut matches = Vec::new();
    for entry in walk.into_iter().filter_entry(visible) {
        match entry {
            Ok(entry) if recursive && !entry.file_type().is_dir() => {}
            Ok(entry) if matcher.is_match(entry.file_name()) => matches.push(entry.into_path()),
            Ok(_) => {}
            Err(cause) if is_harmless(&cause) => {}
            Err(cause) => fail!(Data, "cannot list {}: {cause}", folder.display()),
        }
    }
    Ok(matches)
}

fn matcher(part: &OsStr) -> Result<GlobMatcher> {
    let glob = GlobBuilder::new(&part.to_string_lossy()).build();
    Ok(glob.map_err(|cause| error!(Settings, "data: {cause}"))?.compile_matcher())
}

/// A link back to a folder being listed, or a dead link whose name says that it was not data.
fn is_harmless(cause: &walkdir::Error) -> bool {
    let dead_link = cause.io_error().is_some_and(|io| io.kind() == io::ErrorKind::NotFound);
    let not_data = |path: &Path| {
        let is_data = matches!(names::role(path), Role::Records | Role::Text);
        path.file_name().is_some_and(is_hidden) || (path.extension().is_some() && !is_data)
    };
    cause.loop_ancestor().is_some() || (dead_link && cause.path().is_some_and(not_data))
}

/// Resolves `..`, so that two spellings of one file's path are equal. The file itself may be a link.
fn tidy(path: &Path) -> PathBuf {
    let climbs = path.components().any(|part| part == std::path::Component::ParentDir);
    match (path.parent().filter(|_| climbs).map(fs::canonicalize), path.file_name()) {
        (Some(Ok(folder)), Some(name)) => folder.join(name),
        _ => path.to_owned(),
    }
}

fn is_glob(pattern: &OsStr) -> bool {
    pattern.as_bytes().iter().any(|byte| b"*?[{".contains(byte))
}
