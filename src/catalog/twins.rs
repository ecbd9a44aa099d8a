//! Files that hold the same data: links to one file, and copies in another format or compression.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::Path;

use super::left_out::{LeftOutBy, LeftOutFiles};
use crate::error::{Error, Result, error};
use crate::format::roles::{self, Role};
use crate::format::{DataFile, names};

/// Keeps only the first of several paths to one file.
pub fn drop_links(files: &mut Vec<DataFile>, left_out: &mut LeftOutFiles) -> Result<()> {
    let filled = files.iter().enumerate().filter(|(_, file)| file.size() > 0);
    let mut firsts = HashMap::with_capacity_and_hasher(files.len(), ahash::RandomState::new());
    let mut is_link = vec![false; files.len()];
    // Beside the first path to a file, these are kept too.
    let mut others = HashMap::<usize, Vec<usize>>::new();
    for (at, file) in filled {
        let first = *firsts.entry(file.version.identity()).or_insert(at);
        if first != at {
            let others = others.entry(first).or_default();
            for kept in std::iter::once(first).chain(others.iter().copied()).map(|at| &files[at]) {
                // Some file systems give all their files one inode, so the bytes must agree too.
                is_link[at] = is_link[at]
                    || (is_read_alike(kept, file) && kept.read_ends()? == file.read_ends()?);
            }
            others.extend((!is_link[at]).then_some(at));
        }
    }
    let mut is_link = is_link.into_iter();
    let links = files.extract_if(.., |_| is_link.next() == Some(true));
    left_out.extend(links.map(|file| (file.path.clone(), LeftOutBy::Link)));
    Ok(())
}

/// Refuses a file beside its compressed copy. Where files `were_searched` for, and not named one by
/// one, it also refuses two that differ only in their format's extension.
pub fn refuse_copies(files: &[DataFile], were_searched: bool) -> Result<()> {
    // Most sources have one ending, and so no two files that differ only in it.
    let name = files[0].path.file_name().unwrap_or_default().as_encoded_bytes();
    let stem = names::uncompressed(&files[0].path).file_stem().unwrap_or_default();
    let (first, has_format) = (&name[stem.len()..], ending(&files[0].path).1.is_some());
    if has_format && files.iter().all(|it| it.path.as_os_str().as_encoded_bytes().ends_with(first))
    {
        return Ok(());
    }
    let mut seen = HashMap::<_, Vec<&DataFile>>::new();
    for file in files.iter().filter(|file| file.size() > 0) {
        let name = names::uncompressed(&file.path);
        let has_format = were_searched && roles::role(&file.path) == Role::Records;
        let stem = if has_format { name.file_stem() } else { name.file_name() };
        // In `a.0.gz` and `a.1.gz`, what comes before the compression is no format.
        let stem = stem.filter(|_| roles::role(name) == Role::Records).or(name.file_name());
        let others = seen.entry((file.path.parent(), stem)).or_default();
        if let Some(other) = others.iter().find(|other| is_read_alike(other, file)) {
            return Err(same_data(&other.path, &file.path));
        }
        others.push(file);
    }
    Ok(())
}

/// The extensions that give a file's format and its compression.
pub fn ending(path: &Path) -> (Option<&OsStr>, Option<&OsStr>) {
    (path.extension(), names::uncompressed(path).extension())
}

pub fn same_data(one: &Path, other: &Path) -> Error {
    error!(
        Data,
        "{} and {} look like the same data, which would come twice: give a glob that leaves one \
         out, or set keep_duplicates to true to read both",
        one.display(),
        other.display()
    )
}

/// One file may be read twice on purpose, for two of its fields.
fn is_read_alike(one: &DataFile, other: &DataFile) -> bool {
    (&one.text_key, &one.example_keys, one.selection())
        == (&other.text_key, &other.example_keys, other.selection())
}
