//! A data set's card, read as the `datasets` library reads it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use globset::GlobSet;
use yaml_rust2::parser::Parser;
use yaml_rust2::{Event, Yaml, YamlLoader};

use super::splits::{below, no_such_split};
use crate::error::{Result, error, fail};
use crate::job::{ALL_SPLITS, Format, TRAIN_SPLIT};
use crate::storage::{Storage, glob, is_glob};
use crate::text::{quoted_list, without_bom};

pub const CARD: &str = "README.md";
/// What this file says replaces what the card says.
const CARD_APART: &str = ".huggingface.yaml";
const MAX_CARD_BYTES: u64 = 16 << 20;
const MAX_CARD_DEPTH: usize = 64;
const MAX_COPIED_BYTES: usize = 16 << 20;
const DEFAULT_CONFIG: &str = "default";
/// The value of `config` that disregards the card.
const NO_CONFIG: &str = "none";

const DELIMITERS: &[&str] = &[",", ";", "\t", "|"];

/// The keys by which `datasets` gives other rows, each with the values that give what is read here.
#[rustfmt::skip]
const ROW_KEYS: &[(&str, &[&str])] = &[
    ("filters", &[]), ("columns", &[]), ("field", &[]), ("keep_linebreaks", &["false"]),
    ("sample_by", &["line", "paragraph", "document"]),
    ("encoding", &["utf-8", "utf8", "utf-8-sig", "utf-16"]), ("encoding_errors", &["strict"]),
    ("sep", DELIMITERS), ("delimiter", DELIMITERS), ("header", &["infer", "0"]), ("names", &[]),
    ("column_names", &[]), ("index_col", &["false"]), ("usecols", &[]), ("prefix", &[]),
    ("converters", &[]), ("skipinitialspace", &["false"]), ("skiprows", &["0"]), ("nrows", &[]),
    ("skipfooter", &["0"]), ("lineterminator", &["\n"]), ("quotechar", &["\""]),
    ("quoting", &["0", "1", "2"]), ("doublequote", &["true"]), ("escapechar", &[]),
    ("comment", &[]), ("dialect", &[]), ("na_values", &[]),
];

/// One configuration of a card.
pub struct Configuration {
    /// The folder at which its patterns start.
    pub base: PathBuf,
    /// The patterns of each split. Without any, the files' names decide.
    splits: BTreeMap<String, Vec<String>>,
    /// How its text files are cut into documents.
    pub text_format: Format,
}

/// One of a card's patterns.
pub struct CardPattern {
    /// The file that it names, or the folder that holds all of its matches.
    pub start: PathBuf,
    pub glob: Option<GlobSet>,
}

impl Configuration {
    /// The `wanted` or the default configuration, or `None` if `root` has no card that lists any.
    pub fn read(storage: &Storage, root: &Path, wanted: Option<&str>) -> Result<Option<Self>> {
        let configs = read_configs(storage, root);
        let is_named = |config: &Yaml| name_of(config) == NO_CONFIG;
        if wanted == Some(NO_CONFIG) && !configs.iter().flatten().any(is_named) {
            return Ok(None);
        }
        let configs = configs?;
        if configs.is_empty() {
            return Ok(None);
        }
        let config = choose(root, &configs, wanted)?;
        let refuse = |key: &str| {
            error!(
                Data,
                "the card of {} sets {key:?} for its configuration {:?}, in a way that batchring \
                 cannot honour: give the Dataset that `datasets` loads, or set config to \
                 {NO_CONFIG:?} to read the files without the card",
                root.display(),
                name_of(config)
            )
        };
        let is_honoured = |value: &Yaml, honoured: &[&str]| {
            is_absent(value)
                || text_of(value).is_some_and(|it| honoured.contains(&&*it.to_lowercase()))
        };
        if let Some((key, _)) = ROW_KEYS.iter().find(|it| !is_honoured(&config[it.0], it.1)) {
            return Err(refuse(key));
        }
        // To `datasets`, a header of null is no header.
        if config["header"].is_null() {
            return Err(refuse("header"));
        }
        let folder = text_of(&config["data_dir"]).map(|folder| path_within(&folder));
        Ok(Some(Self {
            base: folder.filter(|it| !it.is_empty()).map_or(root.to_owned(), |it| root.join(it)),
            splits: declared_splits(&config["data_files"]).ok_or_else(|| refuse("data_files"))?,
            text_format: match config["sample_by"].as_str() {
                Some("document") => Format::Text,
                Some("paragraph") => Format::Paragraphs,
                _ => Format::Lines,
            },
        }))
    }

    /// The patterns of a split, or `None` if the configuration lists no files.
    pub fn patterns(&self, split: Option<&str>) -> Result<Option<Vec<CardPattern>>> {
        if self.splits.is_empty() {
            return Ok(None);
        }
        let split = split.unwrap_or(TRAIN_SPLIT);
        let texts: Vec<_> = match self.splits.get(split) {
            Some(patterns) => patterns.iter().collect(),
            None if split == ALL_SPLITS => self.splits.values().flatten().collect(),
            None => return no_such_split(&self.base, split, self.splits.keys().map(|it| &**it)),
        };
        let compile = |text: &String| {
            let plain: PathBuf = Path::new(text).iter().take_while(|it| !is_glob(it)).collect();
            let rest = below(&plain, Path::new(text)).to_string_lossy();
            let glob = glob::matcher(&rest);
            let glob = glob.map_err(|it| {
                error!(Data, "{}: a pattern in its {CARD}: {it}", self.base.display())
            })?;
            Ok(CardPattern {
                start: plain.iter().fold(self.base.clone(), |folder, part| folder.join(part)),
                glob: (!rest.is_empty()).then_some(glob),
            })
        };
        texts.into_iter().map(compile).collect::<Result<_>>().map(Some)
    }
}

impl CardPattern {
    /// As in `datasets`, a wildcard does not lead into a folder such as `__pycache__`.
    pub fn matches(&self, file: &Path) -> bool {
        let Some(glob) = &self.glob else { return file == self.start };
        file.strip_prefix(&self.start).is_ok_and(|rest| {
            let mut folders = rest.parent().into_iter().flatten();
            glob.is_match(rest) && !folders.any(|it| it.as_encoded_bytes().starts_with(b"__"))
        })
    }
}

/// Refuses a data set with a loading script, whose files would be whatever the script downloads.
pub fn refuse_script(storage: &Storage, root: &Path) -> Result<()> {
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

/// Whether a value of `config` asks for something that only a card can have.
pub fn needs_card(config: &str) -> bool {
    ![DEFAULT_CONFIG, NO_CONFIG].contains(&config)
}

fn choose<'a>(root: &Path, configs: &'a [Yaml], wanted: Option<&str>) -> Result<&'a Yaml> {
    // Of two configurations with one name, the later counts.
    let by_name: BTreeMap<_, _> = configs.iter().map(|it| (name_of(it), it)).collect();
    let is_wanted = |(name, config): &(&String, &&Yaml)| match wanted {
        Some(wanted) => *name == wanted,
        None if by_name.len() == 1 => true,
        None => *name == DEFAULT_CONFIG || config["default"].as_bool() == Some(true),
    };
    let lacked = match (&by_name.iter().filter(is_wanted).collect::<Vec<_>>()[..], wanted) {
        ([(_, config)], _) => return Ok(**config),
        (_, Some(wanted)) => format!("configuration {wanted:?}"),
        (_, None) => "single default configuration".into(),
    };
    fail!(
        Settings,
        "{} has no {lacked}: set config to one of {}, or to {NO_CONFIG:?} to disregard the card",
        root.display(),
        quoted_list(by_name.keys())
    )
}

fn name_of(config: &Yaml) -> String {
    text_of(&config["config_name"]).unwrap_or(DEFAULT_CONFIG.into())
}

fn read_configs(storage: &Storage, root: &Path) -> Result<Vec<Yaml>> {
    for name in [CARD_APART, CARD] {
        let Some(file) = storage.find(root.join(name))? else { continue };
        let mut bytes = vec![0; file.size().min(MAX_CARD_BYTES) as usize];
        file.read_at(&mut bytes, 0)?;
        let text = String::from_utf8_lossy(&bytes);
        let text = without_bom(&text);
        let yaml = if name == CARD { front_matter(text) } else { text.to_owned() };
        // Any README may start with lines between dashes, and need not be valid YAML there.
        if !yaml.contains("configs") {
            continue;
        }
        let invalid = |cause: &dyn std::fmt::Display| {
            let path = file.path.display();
            error!(Data, "{path} is not a valid card ({cause}): set config to {NO_CONFIG:?}")
        };
        if is_too_large_to_load(&yaml) {
            return Err(invalid(&"it nests too deeply or repeats too much"));
        }
        let documents = YamlLoader::load_from_str(&yaml).map_err(|cause| invalid(&cause))?;
        match documents.first().map(|card| merged(card)["configs"].clone()) {
            // Old cards list only the names of their script's configurations.
            Some(Yaml::Array(configs)) => {
                return Ok(configs.into_iter().filter(Yaml::is_hash).collect());
            }
            None | Some(Yaml::BadValue | Yaml::Null) => {}
            Some(_) => return Err(invalid(&"its configs are no list")),
        }
    }
    Ok(Vec::new())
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

fn front_matter(card: &str) -> String {
    let mut lines = card.trim_start().lines();
    let is_fence = |line: &str| line.trim_end() == "---";
    match lines.next().is_some_and(is_fence) {
        true => lines.take_while(|line| !is_fence(line)).collect::<Vec<_>>().join("\n"),
        false => String::new(),
    }
}

/// Resolves merge keys, as in `<<: *other`. A map's own keys win, and then those merged first.
fn merged(value: &Yaml) -> Yaml {
    match value {
        Yaml::Array(items) => Yaml::Array(items.iter().map(merged).collect()),
        Yaml::Hash(map) => {
            let mut all = yaml_rust2::yaml::Hash::new();
            for inherited in items_of(&value["<<"]).iter().rev() {
                all.extend(merged(inherited).into_hash().into_iter().flatten());
            }
            let own = map.iter().filter(|(key, _)| key.as_str() != Some("<<"));
            all.extend(own.map(|(key, value)| (key.clone(), merged(value))));
            Yaml::Hash(all)
        }
        other => other.clone(),
    }
}

/// The splits in a card's `data_files`: a pattern, a list of patterns, or a list of `{split,
/// path}`. Any other form gives `None`.
fn declared_splits(data_files: &Yaml) -> Option<BTreeMap<String, Vec<String>>> {
    let mut splits = BTreeMap::<_, Vec<_>>::new();
    for item in items_of(data_files).iter().filter(|_| !is_absent(data_files)) {
        let (split, paths) = match text_of(&item["split"]) {
            Some(split) => (split, items_of(&item["path"])),
            None => (TRAIN_SPLIT.to_owned(), items_of(item)),
        };
        let patterns = splits.entry(split).or_default();
        for path in paths {
            patterns.push(path_within(path.as_str()?));
        }
    }
    (is_absent(data_files) || !splits.is_empty()).then_some(splits)
}

fn items_of(value: &Yaml) -> &[Yaml] {
    value.as_vec().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn is_absent(value: &Yaml) -> bool {
    value.is_badvalue() || value.is_null()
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
        Yaml::Boolean(flag) => Some(flag.to_string()),
        _ => None,
    }
}
