//! Which of a folder's files are its data. A folder has one kind of data, so that none hides another.

use std::path::{Path, PathBuf};

use super::left_out::{LeftOut, LeftOutBy};
use super::splits::names_a_split;
use crate::error::{Result, fail};
use crate::format::roles::{self, Role};
use crate::format::{flat, names};
use crate::job::Format;
use crate::storage::{self, Storage};

/// Files of no known kind are notes up to this size together, if the data is much larger.
const MAX_NOTE_BYTES: u64 = 256 << 10;
const FEW_NOTES: usize = 4;
const TIMES_A_FEW_NOTES: u64 = 10;
const TIMES_MANY_NOTES: u64 = 100;
/// At most this many notes are opened, to see that they hold no records.
const NOTES_OPENED: usize = 64;
const HEAD_BYTES: u64 = 64;

/// The files to read, among all `files` that were found in `folder`.
pub fn data_among(
    storage: &Storage,
    folder: &Path,
    files: Vec<PathBuf>,
    format: Format,
    left_out: &mut LeftOut,
) -> Result<Vec<PathBuf>> {
    let files: Vec<_> = files.into_iter().map(|path| (roles::role(&path), path)).collect();
    let first_of = |roles: &[Role]| {
        roles.iter().copied().find(|wanted| files.iter().any(|(role, _)| role == wanted))
    };
    let wanted = match format {
        Format::Auto => first_of(&[Role::Records, Role::Tokens, Role::Array, Role::Text]),
        Format::Text | Format::Lines | Format::Paragraphs | Format::Ids => first_of(&[Role::Text]),
        Format::Megatron => Some(Role::Tokens),
        _ => None,
    };
    if format == Format::Auto {
        refuse_mixed(files.iter().map(|(role, path)| (*role, &**path)))?;
    }
    let (mut data, mut doubtful) = (Vec::new(), Vec::new());
    for (role, path) in files {
        let is_wanted = match format.token_bytes() {
            Some(_) => names::has_extension(&path, flat::EXTENSIONS),
            None => {
                role == wanted.unwrap_or(Role::Records)
                    || (role == Role::Records && names::may_be_plain(&path))
            }
        };
        match role {
            _ if is_wanted => data.push(path),
            Role::Metadata | Role::NoText => left_out.push((path, LeftOutBy::Name)),
            Role::Text if roles::is_usual_note(&path) => left_out.push((path, LeftOutBy::Name)),
            Role::Text if format == Format::Auto => doubtful.push(path),
            Role::Other => doubtful.push(path),
            _ => left_out.push((path, LeftOutBy::Format)),
        }
    }
    if !data.is_empty() {
        doubtful.sort();
        check_notes(storage, folder, &doubtful, &data)?;
    }
    left_out.extend(doubtful.into_iter().map(|path| (path, LeftOutBy::Size)));
    Ok(data)
}

/// Token files beside records were made from them, or are arrays of something else, such as lengths.
pub fn refuse_mixed<'a>(files: impl Iterator<Item = (Role, &'a Path)>) -> Result<()> {
    let mut firsts: [Option<&Path>; 3] = [None; 3];
    for (role, path) in files {
        let kind = [Role::Records, Role::Tokens, Role::Array].iter().position(|&it| it == role);
        if let Some(first) = kind.map(|kind| &mut firsts[kind]) {
            *first = Some(first.filter(|it| it.as_os_str() < path.as_os_str()).unwrap_or(path));
        }
    }
    if let [one, other, ..] = firsts.into_iter().flatten().collect::<Vec<_>>()[..] {
        fail!(
            Data,
            "{} would be read as token ids beside {}, though it may hold the same data again, or no \
             ids at all: set format to the kind to read, or give data an entry for each kind",
            other.display(),
            one.display()
        );
    }
    Ok(())
}

/// Refuses the folder unless all of `notes` are too small to matter, and none holds records.
fn check_notes(
    storage: &Storage,
    folder: &Path,
    notes: &[PathBuf],
    data: &[PathBuf],
) -> Result<()> {
    let refuse = |note: &Path| {
        let taken = data.iter().min().expect("there is data").display();
        let (what, cure) = match roles::role(note) {
            Role::Text => {
                ("plain text", "set format to the kind to read, or give data a glob for each")
            }
            _ => ("named like no data", "give data a glob of the files to read"),
        };
        fail!(
            Data,
            "{} is {what}, but may be data that {taken} would hide: {cure}, such as {}/*",
            note.display(),
            folder.display()
        )
    };
    let (mut bytes, mut opened, mut largest) = (0, 0, None);
    for path in notes {
        let Some(storage::PathKind::File(version)) = storage.look_up(path)? else {
            refuse_if_data_is_missing(storage, path)?;
            continue;
        };
        if version.size == 0 {
            continue;
        }
        (bytes, opened) = (bytes + version.size, opened + 1);
        largest = largest.max(Some((version.size, path)));
        let is_of_a_split = roles::role(path) == Role::Text
            && path.file_name().is_some_and(|name| names_a_split(name.as_ref()));
        if bytes > MAX_NOTE_BYTES || is_of_a_split {
            return refuse(path);
        }
        if opened <= NOTES_OPENED {
            let mut head = vec![0; version.size.min(HEAD_BYTES) as usize];
            storage
                .object(path.clone(), storage::PathKind::File(version))?
                .read_at(&mut head, 0)?;
            if roles::starts_like_records(&head) {
                return refuse(path);
            }
        }
    }
    let Some((_, largest)) = largest else { return Ok(()) };
    let mut needed = bytes * if opened <= FEW_NOTES { TIMES_A_FEW_NOTES } else { TIMES_MANY_NOTES };
    for path in data {
        needed = needed.saturating_sub(storage.find(path.clone())?.map_or(0, |file| file.size()));
        if needed == 0 {
            return Ok(());
        }
    }
    refuse(largest)
}

/// A link to nothing is harmless only if its name says that it was not data.
pub fn refuse_if_data_is_missing(storage: &Storage, path: &Path) -> Result<()> {
    let is_harmless = match roles::role(path) {
        Role::Metadata | Role::NoText | Role::Other => path.extension().is_some(),
        Role::Records | Role::Text | Role::Tokens | Role::Array => false,
    };
    match is_harmless || path.file_name().is_some_and(storage::is_hidden) || storage.exists(path)? {
        true => Ok(()),
        false => Err(storage::missing(path)),
    }
}
