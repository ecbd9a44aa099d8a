//! The files of a data set's configuration and split, chosen as the `datasets` library chooses them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use yaml_rust2::parser::Parser;
use yaml_rust2::{Event, Yaml, YamlLoader};

use crate::error::{Result, error, fail};
use crate::format::is_beside_saved;
use crate::format::names;
use crate::format::roles::{self, Role};
use crate::storage::{self, FolderEntry, PathKind, Reach, Storage, is_glob};
use crate::text::without_bom;

const CARD: &str = "README.md";
const MAX_CARD_BYTES: u64 = 16 << 20;
const MAX_CARD_DEPTH: usize = 64;
const MAX_COPIED_BYTES: usize = 16 << 20;
const DEFAULT_CONFIG: &str = "default";
const TRAIN: &str = "train";
const MAX_NAMES_LISTED: usize = 20;

/// The words in a file's or a folder's name that give its split, and what may stand beside them.
const KEYWORDS: [(&str, &str); 3] = [
    (TRAIN, "{train,training}"),
    ("validation", "{validation,valid,dev,val}"),
    ("test", "{test,testing,eval,evaluation}"),
];
const GAP: &str = "[-._ 0-9]";
const SHARD: &str = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*";

/// The patterns of each split.
type Splits = BTreeMap<String, Vec<String>>;

/// The files of a configuration's split, in the data set whose folder is `root`.
pub fn files(
    storage: &Storage,
    root: &Path,
    config: Option<&str>,
    split: Option<&str>,
) -> Result<Vec<PathBuf>> {
    let (shown, split) = (root.display(), split.unwrap_or(TRAIN));
    if storage.look_up(root)?.ok_or_else(|| storage::missing(root))? != PathKind::Folder {
        fail!(
            Settings,
            "config and split choose among a folder's files, and {shown} is a file. \
             To cut a split out of a file, set holdout"
        );
    }
    refuse_script(storage, root)?;
    let config = choose_config(storage, root, config)?;
    let base =
        config["data_dir"].as_str().map_or(root.to_owned(), |dir| root.join(path_within(dir)));
    let declared = declared_splits(&config["data_files"]);
    let is_declared = declared.is_some();
    let splits = declared.map_or_else(|| splits_by_name(storage, &base), Ok)?;
    let Some(patterns) = splits.get(split) else {
        let known = listed(splits.keys().map(String::as_str));
        fail!(Settings, "{shown} has no split {split:?}: set split to one of {known}");
    };
    let mut files = matching(storage, &base, patterns)?;
    if !is_declared {
        keep_commonest_kind(&mut files);
    }
    if files.is_empty() {
        fail!(
            Data,
            "{shown} has no file that batchring reads for its split {split:?} ({}): see its \
             files, and give a glob of those to read",
            patterns.join(", ")
        );
    }
    Ok(files)
}

/// The files that are named only for other splits, if `root` is a folder with files named for a
/// training split.
pub fn beside_training(storage: &Storage, root: &Path) -> Result<BTreeSet<PathBuf>> {
    let mut others = BTreeSet::new();
    if storage.look_up(root)? == Some(PathKind::Folder) {
        let mut splits = splits_by_name(storage, root)?;
        if let Some(training) = splits.remove(TRAIN) {
            others.extend(matching(
                storage,
                root,
                &splits.into_values().flatten().collect::<Vec<_>>(),
            )?);
            matching(storage, root, &training)?.iter().for_each(|file| _ = others.remove(file));
        }
    }
    Ok(others)
}

/// Refuses a data set with a loading script, whose files would be whatever the script downloads.
fn refuse_script(storage: &Storage, root: &Path) -> Result<()> {
    let text = root.to_string_lossy();
    let set = text.split('@').next().unwrap_or_default();
    let script = format!("{}.py", set.rsplit('/').next().unwrap_or_default());
    if storage.exists(&root.join(&script))? {
        fail!(
            Data,
            "{text} is made by a script, {script}, which batchring does not run: give a glob of \
             its data files, or of the hub's Parquet copy under @refs/convert/parquet/, which \
             holds only the first 5 GB"
        );
    }
    Ok(())
}

/// The card's entry for the configuration, or null if the card lists none.
fn choose_config(storage: &Storage, root: &Path, wanted: Option<&str>) -> Result<Yaml> {
    let (shown, card) = (root.display(), read_card(storage, root)?);
    let configs = card["configs"].as_vec().map_or(&[][..], Vec::as_slice);
    let name = |config: &Yaml| text_of(&config["config_name"]).unwrap_or(DEFAULT_CONFIG.into());
    if configs.is_empty() {
        return match wanted {
            None | Some(DEFAULT_CONFIG) => Ok(Yaml::Null),
            Some(wanted) => Err(error!(
                Settings,
                "{shown} has no configuration {wanted:?}, as no {CARD} there lists any: leave \
                 config out, or give the path of a folder in it"
            )),
        };
    }
    let is_wanted = |config: &&Yaml| match wanted {
        Some(wanted) => name(config) == wanted,
        None if configs.len() == 1 => true,
        None => name(config) == DEFAULT_CONFIG || config["default"].as_bool() == Some(true),
    };
    configs.iter().find(is_wanted).cloned().ok_or_else(|| {
        let names: Vec<_> = configs.iter().map(name).collect();
        let lacked =
            wanted.map_or("default configuration".into(), |it| format!("configuration {it:?}"));
        let known = listed(names.iter().map(String::as_str));
        error!(Settings, "{shown} has no {lacked}: set config to one of {known}")
    })
}

/// The YAML at the head of the card.
fn read_card(storage: &Storage, root: &Path) -> Result<Yaml> {
    let Some(file) = storage.find(root.join(CARD))? else { return Ok(Yaml::Null) };
    let mut bytes = vec![0; file.size().min(MAX_CARD_BYTES) as usize];
    file.read_at(&mut bytes, 0)?;
    let text = String::from_utf8_lossy(&bytes);
    let mut lines = without_bom(&text).trim_start().lines();
    let is_fence = |line: &str| line.trim_end() == "---";
    if !lines.next().is_some_and(is_fence) {
        return Ok(Yaml::Null);
    }
    let yaml = lines.take_while(|line| !is_fence(line)).collect::<Vec<_>>().join("\n");
    if is_too_large_to_load(&yaml) {
        let path = file.path.display();
        fail!(Data, "{path} nests too deeply or repeats too much; give a glob of the files");
    }
    let documents = YamlLoader::load_from_str(&yaml).map_err(|cause| {
        error!(Data, "{} is not valid YAML: {cause}; give a glob of the files", file.path.display())
    })?;
    Ok(documents.into_iter().next().unwrap_or(Yaml::Null))
}

/// The library recurses for each level, and copies each value that has an anchor, and again for each
/// alias. So a small card could overflow the daemon's stack or fill its memory.
fn is_too_large_to_load(yaml: &str) -> bool {
    let (mut parser, mut open) = (Parser::new_from_str(yaml), Vec::new());
    let (mut anchored, mut bytes, mut copied) = (BTreeMap::new(), 0, 0);
    while open.len() <= MAX_CARD_DEPTH && copied <= MAX_COPIED_BYTES {
        let before = bytes;
        bytes += size_of::<Yaml>();
        // If the event ends a value, these are its anchor and the bytes before it.
        let (anchor, start) = match parser.next_token().map(|(event, _)| event) {
            Err(_) | Ok(Event::StreamEnd) => return false,
            Ok(Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _)) => {
                open.push((anchor, before));
                continue;
            }
            Ok(Event::SequenceEnd | Event::MappingEnd) => open.pop().unwrap_or_default(),
            Ok(Event::Scalar(text, _, anchor, _)) => {
                bytes += text.len();
                (anchor, before)
            }
            Ok(Event::Alias(anchor)) => {
                let size = anchored.get(&anchor).unwrap_or(&0);
                (bytes, copied) = (bytes + size, copied + size);
                continue;
            }
            Ok(_) => continue,
        };
        if anchor > 0 {
            anchored.insert(anchor, bytes - start);
            copied += bytes - start;
        }
    }
    true
}

/// The splits in a card's `data_files`: a pattern, a list of patterns, or a list of `{split,
/// path}`.
fn declared_splits(data_files: &Yaml) -> Option<Splits> {
    let items = |value: &Yaml| value.as_vec().cloned().unwrap_or_else(|| vec![value.clone()]);
    let mut splits = Splits::new();
    for item in items(data_files) {
        let (split, paths) = match text_of(&item["split"]) {
            Some(split) => (split, items(&item["path"])),
            None => (TRAIN.to_owned(), vec![item]),
        };
        for path in paths.iter().filter_map(Yaml::as_str) {
            splits.entry(split.clone()).or_default().push(path_within(path));
        }
    }
    (!splits.is_empty()).then_some(splits)
}

/// Finds splits by the names of shards, or else of folders, or else of files. Without any such
/// name, all files are for training.
fn splits_by_name(storage: &Storage, base: &Path) -> Result<Splits> {
    let everything = vec!["**".to_owned()];
    // One listing answers all the questions below.
    let files = matching(storage, base, &everything)?;
    let has_match = |pattern: &str| {
        let glob = matcher(pattern).expect("these patterns are valid");
        files.iter().filter(move |file| file.strip_prefix(base).is_ok_and(|it| glob.is_match(it)))
    };
    let shards = has_match(&format!("data/*{SHARD}")).filter_map(|file| {
        let (before, _) = file.file_name()?.to_str()?.split_once("-of-")?;
        Some(before.rsplit_once('-')?.0.to_owned())
    });
    let of_shards: Splits =
        shards.map(|split| (split.clone(), vec![format!("data/{split}{SHARD}")])).collect();
    let by_keyword = |forms: &[&str]| -> Splits {
        let patterns = |words| -> Vec<_> {
            forms.iter().map(|form| form.replace('W', words).replace('~', GAP)).collect()
        };
        let splits = KEYWORDS.map(|(split, words)| (split.to_owned(), patterns(words)));
        let is_there =
            |patterns: &[String]| patterns.iter().any(|it| has_match(it).next().is_some());
        splits.into_iter().filter(|(_, patterns)| is_there(patterns)).collect()
    };
    let of_folders = by_keyword(&["**/W/**", "**/W~*/**", "**/*~W/**", "**/*~W~*/**"]);
    let of_files = by_keyword(&["**/W~*", "**/*~W~*"]);
    let found = [of_shards, of_folders, of_files].into_iter().find(|splits| !splits.is_empty());
    Ok(found.unwrap_or_else(|| [(TRAIN.to_owned(), everything)].into()))
}

/// The data files under `base` that match any of `patterns`.
fn matching(storage: &Storage, base: &Path, patterns: &[String]) -> Result<Vec<PathBuf>> {
    let mut found = BTreeSet::new();
    for pattern in patterns {
        let plain: PathBuf = Path::new(pattern).iter().take_while(|it| !is_glob(it)).collect();
        let (start, glob) = (base.join(&plain), matcher(pattern)?);
        let is_match = |file: &PathBuf| {
            let below = file.strip_prefix(&start).ok().and_then(Path::parent);
            let is_special =
                |folder: &std::ffi::OsStr| folder.as_encoded_bytes().starts_with(b"__");
            file.strip_prefix(base).is_ok_and(|relative| glob.is_match(relative))
                && !below.is_some_and(|folders| folders.iter().any(is_special))
                && matches!(roles::role(file), Role::Records | Role::Text)
        };
        match storage.look_up(&start)? {
            Some(PathKind::Folder) => {
                let files = storage.list(&start, Reach::Tree, false)?.into_iter();
                let files = files.filter_map(|entry| match entry {
                    FolderEntry::File(path) | FolderEntry::Missing(path) => Some(path),
                    FolderEntry::Folder(_) => None,
                });
                found.extend(files.filter(is_match));
            }
            Some(_) => found.extend(Some(start.clone()).filter(is_match)),
            // A file that the card names must be there, where a glob may match nothing.
            None if plain == Path::new(pattern) => return Err(storage::missing(&start)),
            None => {}
        }
    }
    let unless_cache = |file: PathBuf| Ok((!is_beside_saved(storage, &file)?).then_some(file));
    found.into_iter().map(unless_cache).filter_map(Result::transpose).collect()
}

/// Keeps the files of the commonest format, since a repository may also hold notes, or its records
/// in a second format. Parquet wins a tie.
fn keep_commonest_kind(files: &mut Vec<PathBuf>) {
    let kind = |file: &Path| match names::uncompressed(file) {
        name if names::has_extension(name, names::JSON) => "json".into(),
        name => name.extension().unwrap_or_default().to_ascii_lowercase(),
    };
    let mut counts = BTreeMap::new();
    files.iter().for_each(|file| *counts.entry(kind(file)).or_insert(0) += 1);
    let rank = |(kind, count): &(std::ffi::OsString, usize)| {
        (*count, ["parquet", "arrow", "json", "csv"].map(|first| kind == first))
    };
    if let Some((commonest, _)) = counts.into_iter().max_by_key(rank) {
        files.retain(|file| kind(file) == commonest);
    }
}

fn matcher(pattern: &str) -> Result<globset::GlobSet> {
    storage::glob::matcher(pattern).map_err(|cause| error!(Data, "the data set's {CARD}: {cause}"))
}

/// A card's path without `.`, `..` and spare slashes, so that it cannot lead out of the data set.
fn path_within(path: &str) -> String {
    path.split('/').filter(|part| !["", ".", ".."].contains(part)).collect::<Vec<_>>().join("/")
}

/// A YAML value as text, since a name such as 2024 is a number to YAML.
fn text_of(value: &Yaml) -> Option<String> {
    match value {
        Yaml::String(text) | Yaml::Real(text) => Some(text.clone()),
        Yaml::Integer(number) => Some(number.to_string()),
        _ => None,
    }
}

fn listed<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = names.len().saturating_sub(MAX_NAMES_LISTED);
    let shown: Vec<_> = names.take(MAX_NAMES_LISTED).map(|name| format!("{name:?}")).collect();
    shown.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}
