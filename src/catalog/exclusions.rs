//! An `exclude` list: its ids, and the files that it names.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use ahash::AHashSet;

use super::wrong_ids::{Listed, Lookalikes, first_rounded};
use crate::error::{Error, Result, error, fail};
use crate::job::{ExcludeList, ExcludeSetting, ROUNDED_ID};
use crate::order::scramble;
use crate::record::DocumentId;
use crate::storage;
use crate::text::{excerpt, without_bom};

/// That is some 25 million ids, which take as much memory again.
const MAX_LIST_BYTES: u64 = 512 << 20;

#[derive(Default)]
pub struct IdList {
    /// Each id once, in the order in which they were given.
    pub ids: Vec<DocumentId>,
    set: AHashSet<DocumentId>,
    /// It does not depend on that order.
    pub digest: u64,
    /// The file that it was read from.
    pub path: Option<String>,
    lookalikes: Lookalikes,
}

pub struct Exclusions {
    pub ids: Arc<IdList>,
    /// Whatever is no id, with its line or its place in the list.
    names: Vec<(usize, String)>,
    rounded: Option<Listed>,
}

/// The files that a list may name, by the last part of their paths. Each has a value of the caller's.
pub type FilesByName<'a, T> = HashMap<&'a OsStr, Vec<(&'a Path, T)>>;

impl IdList {
    pub fn contains(&self, id: DocumentId) -> bool {
        self.set.contains(&id)
    }

    /// Refuses an id that was meant for the document with this hash, which is not excluded.
    pub fn check_is_not_meant(&self, document: DocumentId) -> Result<()> {
        let Some((id, number)) = self.lookalikes.find(document) else { return Ok(()) };
        fail!(
            Settings,
            "{}: {id} is nearly the id of a document that would be trained on, so it was mistyped \
             or rounded. Add {document} to the list, and resume with replan=True",
            self.place(number)
        )
    }

    /// Returns whether the id is new.
    fn push(&mut self, id: DocumentId) -> bool {
        let is_new = self.set.insert(id);
        if is_new {
            self.ids.push(id);
            self.digest = self.digest.wrapping_add(scramble(id.value()));
        }
        is_new
    }

    fn place(&self, number: usize) -> String {
        match &self.path {
            Some(path) => format!("exclude: {path}, line {number}"),
            None => format!("exclude, item {number}"),
        }
    }
}

impl FromIterator<DocumentId> for IdList {
    fn from_iter<I: IntoIterator<Item = DocumentId>>(ids: I) -> Self {
        let mut list = Self::default();
        for id in ids {
            list.push(id);
        }
        list
    }
}

impl Exclusions {
    /// One for each list of a setting.
    pub fn read_all(setting: Option<&ExcludeSetting>) -> Result<Vec<Self>> {
        setting.iter().flat_map(|it| &it.lists).map(Self::read).collect()
    }

    pub fn read(list: &ExcludeList) -> Result<Self> {
        let mut ids = IdList { path: list.path().map(str::to_owned), ..IdList::default() };
        let (mut listed, mut names) = (Vec::new(), Vec::new());
        let mut add = |number: usize, item: &str| match DocumentId::parse(item) {
            Some(id) => listed.extend(ids.push(id).then_some((id, number))),
            // This is the value of `document_ids` for padding.
            None if item == "0" => {}
            None => names.push((number, item.to_owned())),
        };
        match list {
            ExcludeList::Items(items) => {
                for (number, item) in (1..).zip(items) {
                    match item.as_str() {
                        Some(text) => add(number, text.trim()),
                        None => add(number, &item.to_string()),
                    }
                }
            }
            ExcludeList::File(path) => {
                let text = read_text(path)?.replace("\r\n", "\n");
                let lines = (1..).zip(text.split(['\n', '\r']).map(item_in));
                lines.filter(|it| !it.1.is_empty()).for_each(|(number, item)| add(number, item));
            }
        }
        ids.lookalikes = Lookalikes::of(&listed);
        Ok(Self { ids: Arc::new(ids), names, rounded: first_rounded(&listed) })
    }

    /// Refuses a list whose ids, which are to be hashes, have been rounded.
    pub fn check_hashes(&self) -> Result<()> {
        let Some((id, number)) = self.rounded else { return Ok(()) };
        fail!(Settings, "{}: {id} {ROUNDED_ID}", self.ids.place(number))
    }

    pub fn names_files(&self) -> bool {
        !self.names.is_empty()
    }

    /// The values of the `files` that it names. A name is the end of just one path, so that it still
    /// holds when the data has moved.
    pub fn named_among<T: Copy>(&self, files: &FilesByName<T>, may_lack: bool) -> Result<Vec<T>> {
        let mut values = Vec::new();
        for (number, name) in &self.names {
            let end = storage::path_of(name);
            let end = PathBuf::from_iter(end.components().filter(|it| *it != Component::CurDir));
            let all = end.file_name().and_then(|last| files.get(last)).into_iter().flatten();
            let found = Vec::from_iter(all.filter(|(path, _)| path.ends_with(&end)));
            let Some((first, _)) = found.first() else {
                if may_lack {
                    continue;
                }
                return Err(self.names_nothing(*number, name, files));
            };
            if let Some((other, _)) = found.iter().find(|(path, _)| path != first) {
                let (at, first, other) =
                    (self.ids.place(*number), first.display(), other.display());
                fail!(
                    Settings,
                    "{at}: {name:?} could be {first} or {other}: give more of its path"
                );
            }
            values.extend(found.iter().map(|(_, value)| *value));
        }
        Ok(values)
    }

    fn names_nothing<T>(&self, number: usize, name: &str, files: &FilesByName<T>) -> Error {
        let is_list = |(path, _): &(&Path, T)| self.ids.path.as_deref() == path.to_str();
        let cure = match files.values().flatten().any(is_list) {
            true => "To leave out this file itself, give its path in a list",
            false => "Give an id as `batchring trace` prints it, or the end of a file's path",
        };
        let (at, name) = (self.ids.place(number), excerpt(name));
        // A spreadsheet may write a comma for the point.
        let value = name.replace(',', ".").parse::<f64>();
        if value.is_ok_and(|it| it > 1e15 && it < 1e19) && name.contains(['.', ',', 'e', 'E']) {
            return error!(Settings, "{at}: {name} {ROUNDED_ID}");
        }
        error!(Settings, "{at}: {name:?} is neither a document's id nor a file of the data. {cure}")
    }
}

/// A line without its comment. Files get joined with `cat`, so any line may have a byte-order mark.
fn item_in(line: &str) -> &str {
    let line = without_bom(line);
    let starts_comment = |&at: &usize| at == 0 || line[..at].ends_with([' ', '\t']);
    let end = line.match_indices('#').map(|(at, _)| at).find(starts_comment);
    line[..end.unwrap_or(line.len())].trim()
}

fn read_text(path: &str) -> Result<String> {
    let failed = |cause: &dyn std::fmt::Display| {
        error!(
            Settings,
            "exclude: cannot read {path}: {cause}. Give a text file with an id or a file's name on \
             each line, or a list of them"
        )
    };
    // To open a pipe could wait for ever, and every rank reads the list.
    let file = std::fs::metadata(path).map_err(|cause| failed(&cause))?;
    if !file.is_file() {
        return Err(failed(&"it is not a file"));
    }
    if file.len() > MAX_LIST_BYTES {
        return Err(failed(&format!("it is larger than {} MiB", MAX_LIST_BYTES >> 20)));
    }
    let mut bytes = Vec::new();
    let read = |file: std::fs::File| file.take(MAX_LIST_BYTES).read_to_end(&mut bytes);
    std::fs::File::open(path).and_then(read).map_err(|cause| failed(&cause))?;
    // Bytes that are no text make a line that is no id, which is refused with its number.
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
    };
    Ok(match bytes[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    })
}
