//! Which of a folder's files are its data. A folder has one kind of data, so that none hides another.

use std::path::{Path, PathBuf};

use super::left_out::{LeftOutBy, LeftOutFiles};
use super::splits::is_only_a_split;
use crate::error::{Error, Result, error, fail};
use crate::format::roles::{self, Role};
use crate::format::{flat, names};
use crate::job::Format;
use crate::storage::{self, PathKind, Storage};

/// Files of no known kind are notes up to this size together, if the data is much larger.
const MAX_NOTE_BYTES: u64 = 256 << 10;
const FEW_NOTES: usize = 4;
const TIMES_A_FEW_NOTES: u64 = 10;
const TIMES_MANY_NOTES: u64 = 100;
/// At most this many notes are opened, to see that they hold no records.
const NOTES_OPENED: usize = 64;
/// A data set may well come with this many programs and papers, of any size.
const FEW_PROGRAMS: usize = 16;
const HEAD_BYTES: u64 = 64;

/// The files to read, among all `files` that were found in `folder`.
pub fn data_among(
    storage: &Storage,
    folder: &Path,
    files: Vec<PathBuf>,
    format: Format,
    left_out: &mut LeftOutFiles,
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
    let (mut data, mut doubtful, mut programs) = (Vec::new(), Vec::new(), Vec::new());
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
            Role::Program => programs.push(path),
            Role::Text if format == Format::Auto => doubtful.push(path),
            Role::Other => doubtful.push(path),
            _ => left_out.push((path, LeftOutBy::Format)),
        }
    }
    if !data.is_empty() {
        doubtful.sort();
        check_notes(storage, folder, &doubtful, &data)?;
        check_programs(storage, folder, &programs, &data)?;
    }
    left_out.extend(programs.into_iter().map(|path| (path, LeftOutBy::Name)));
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
    let (mut bytes, mut opened, mut unnamed) = (0, 0, Vec::new());
    for path in notes {
        let Some(kind @ PathKind::File(version)) = storage.look_up(path)? else {
            refuse_if_data_is_missing(storage, path)?;
            continue;
        };
        if version.size == 0 {
            continue;
        }
        (bytes, opened) = (bytes + version.size, opened + 1);
        let mut head = vec![0; version.size.min(HEAD_BYTES) as usize];
        if opened <= NOTES_OPENED {
            storage.object(path.clone(), kind)?.read_at(&mut head, 0)?;
        }
        let is_a_split = roles::role(path) == Role::Text
            && path.file_name().is_some_and(|name| is_only_a_split(name.as_ref()));
        if bytes > MAX_NOTE_BYTES || is_a_split || roles::starts_like_records(&head) {
            return Err(would_be_hidden(folder, path, data));
        }
        if opened > FEW_PROGRAMS || !roles::is_usual_note(path) {
            unnamed.push((version.size, path));
        }
    }
    let times = if unnamed.len() <= FEW_NOTES { TIMES_A_FEW_NOTES } else { TIMES_MANY_NOTES };
    let least = times * unnamed.iter().map(|it| it.0).sum::<u64>();
    match unnamed.iter().max() {
        Some((_, largest)) if bytes_up_to(storage, data, least)? < least => {
            Err(would_be_hidden(folder, largest, data))
        }
        _ => Ok(()),
    }
}

/// Refuses a folder that is mostly code or pages, since those are then its data.
fn check_programs(
    storage: &Storage,
    folder: &Path,
    programs: &[PathBuf],
    data: &[PathBuf],
) -> Result<()> {
    if programs.len() > FEW_PROGRAMS.max(data.len()) {
        let bytes = bytes_up_to(storage, programs, u64::MAX)?;
        if bytes_up_to(storage, data, bytes)? < bytes {
            return Err(would_be_hidden(
                folder,
                programs.iter().min().expect("there are many"),
                data,
            ));
        }
    }
    Ok(())
}

/// The size of `files` together. No more are looked up once it has reached `enough`.
fn bytes_up_to(storage: &Storage, files: &[PathBuf], enough: u64) -> Result<u64> {
    let (mut files, mut bytes) = (files.iter(), 0);
    while let Some(path) = files.next().filter(|_| bytes < enough) {
        if let Some(PathKind::File(version)) = storage.look_up(path)? {
            bytes += version.size;
        }
    }
    Ok(bytes)
}

fn would_be_hidden(folder: &Path, file: &Path, data: &[PathBuf]) -> Error {
    let (what, cure) = match roles::role(file) {
        Role::Text => ("is plain text", "set format to the kind to read, or give a glob"),
        _ => ("has no data format's extension", "give a glob of the files to read"),
    };
    error!(
        Data,
        "{} {what}, so it would be left out beside {}, but it may be data: {cure}, such as {}/*",
        file.display(),
        data.iter().min().expect("there is data").display(),
        folder.display()
    )
}

/// A link to nothing is harmless only if its name says that it was not data.
pub fn refuse_if_data_is_missing(storage: &Storage, path: &Path) -> Result<()> {
    let is_harmless = match roles::role(path) {
        Role::Metadata | Role::NoText | Role::Program | Role::Other => path.extension().is_some(),
        Role::Records | Role::Text | Role::Tokens | Role::Array => false,
    };
    match is_harmless || path.file_name().is_some_and(storage::is_hidden) || storage.exists(path)? {
        true => Ok(()),
        false => Err(storage::missing(path)),
    }
}
