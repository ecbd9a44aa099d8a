//! Small files that are written whole or not at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result, error, fail};

pub fn cannot_write(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let cure = match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                ". Make room and run the same command, which continues"
            }
            _ => "",
        };
        error!(System, "cannot write {}: {cause}{cure}", path.display())
    }
}

/// `None` if the file is missing, or is not what this version writes.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Ok(bytes) => Ok(serde_json::from_slice(&bytes).ok()),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => fail!(System, "cannot read {}: {cause}", path.display()),
    }
}

pub fn replace_json(path: &Path, draft: &Path, value: &impl Serialize) -> Result<()> {
    write_json(draft, value).and_then(|()| put_in_place(draft, path))
}

/// Makes `path` whole or not at all, from a `draft` that has been written.
pub fn put_in_place(draft: &Path, path: &Path) -> Result<()> {
    fs::rename(draft, path).map_err(cannot_write(path))?;
    sync_folder(path.parent().expect("it is in a folder"));
    Ok(())
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, &(serde_json::to_string_pretty(value).expect("it is plain data") + "\n"))
}

pub fn write(path: &Path, text: &str) -> Result<()> {
    let write = |mut file: File| file.write_all(text.as_bytes()).and_then(|()| file.sync_data());
    File::create(path).and_then(write).map_err(cannot_write(path))
}

/// Makes renames last through a power cut, on the file systems that can.
pub fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}
