//! Files that are not read, and what to do about each.
//!
//! They are refused as a whole, or `on_error="skip"` would pass over them line by line.

use std::path::Path;

use super::guard::Fault;
use super::names::has_extension;
use super::{Family, Guess, Layout, Probe};
use crate::error::{Error, error};
use crate::storage::Object;
use crate::text::is_git_lfs_pointer;

/// The two parts of the message "FILE is WHAT: CURE".
pub type Verdict = (&'static str, &'static str);

/// Why a file cannot be opened.
pub enum OpenError {
    /// The file is of a kind that is not read. Every machine finds the same.
    Is { what: String, cure: &'static str },
    /// The file's content is at fault in another way. Every machine finds the same.
    Faulty(String),
    /// This machine could not read the file.
    Failed(Error),
}

impl From<Error> for OpenError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Verdict> for OpenError {
    fn from((what, cure): Verdict) -> Self {
        Self::Is { what: what.into(), cure }
    }
}

impl OpenError {
    /// The error for a `fault` in a table's footer or headers. `kind` is such as "a Parquet file".
    pub(super) fn of_table(kind: &str, fault: Fault) -> Self {
        match fault {
            Fault::Machine(error) => Self::Failed(error),
            Fault::Damage(cause) => Self::Is {
                what: format!("{kind} that is cut off or damaged ({cause})"),
                cure: FETCH_AGAIN,
            },
        }
    }

    /// Why the file is a bad record, if it is found out only when the stream reaches it.
    pub fn into_cause(self) -> Result<String, Error> {
        match self {
            Self::Is { what, cure } => Ok(format!("it is {what}: {cure}")),
            Self::Faulty(cause) => Ok(cause),
            Self::Failed(error) => Err(error),
        }
    }

    /// The error that stops a job on the file at `path`.
    pub fn at(self, path: &Path) -> Error {
        match self {
            Self::Is { what, cure } => error!(Data, "{} is {what}: {cure}", path.display()),
            Self::Faulty(cause) => error!(Data, "{}: {cause}", path.display()),
            Self::Failed(error) => error,
        }
    }
}

/// Files with these extensions are taken from a folder and then refused, so that they are not left
/// out in silence.
#[rustfmt::skip]
pub(super) const FAMILY: Family = Family {
    extensions: &[
        "zip", "tar", "tgz", "7z", "avro", "orc", "tfrecord", "mds", "npz", "h5", "hdf5", "sqlite",
    ],
    guess: |file| has_extension(&file.path, FAMILY.extensions).then_some(Guess::Unknown),
    open: refuse_by_signature,
};

const DECOMPRESS: &str = "decompress it first, or compress it with zstd or gzip";
const UNPACK: &str = "unpack it first";
pub const CONVERT: &str = "convert it to JSON Lines or Parquet";
pub const FETCH_AGAIN: &str = "download or write it again";
pub const RECODE: &str = "save it as UTF-8";
/// The classes of `batchring.compat` get this message too, and have no `format` setting.
pub const ANY_FORMAT: &str = "read it with a Loader or a command, and leave format out";

pub const LONE_BIN: Verdict = (
    "not one of a Megatron .bin and .idx pair",
    "keep both files together, under one name; or, for a flat token file, set format to \
     \"uint16\" or \"uint32\"",
);

/// The marks of binary formats, each with the offset at which it stands.
#[rustfmt::skip]
const SIGNATURES: &[(usize, &[u8], Verdict)] = &[
    (0, b"\x1f\x8b", ("compressed twice", "decompress it once")),
    (0, b"\x28\xb5\x2f\xfd", ("compressed twice", "decompress it once")),
    (0, b"BZh", ("bzip2-compressed", DECOMPRESS)),
    (0, b"\xfd7zXZ\0", ("xz-compressed", DECOMPRESS)),
    (0, b"\x04\x22\x4d\x18", ("lz4-compressed", DECOMPRESS)),
    (0, b"PK\x03\x04", ("a zip archive", UNPACK)),
    (0, b"7z\xbc\xaf\x27\x1c", ("a 7z archive", UNPACK)),
    (257, b"ustar\0", ("a tar archive", UNPACK)),
    (257, b"ustar  \0", ("a tar archive", UNPACK)),
    (0, b"Obj\x01", ("an Avro file", CONVERT)),
    (0, b"\x93NUMPY", ("a NumPy array", CONVERT)),
    (0, b"\x89HDF", ("an HDF5 file", CONVERT)),
    (0, b"SQLite format 3\0", ("an SQLite database", CONVERT)),
    (0, b"PARE\x15", ("an encrypted Parquet file", "decrypt it first")),
    (0, b"MMIDIDX\0\0", ("a Megatron index without its .bin", "keep the two files together")),
    (0, b"\xff\xfe\0\0", ("UTF-32 text", RECODE)),
    (0, b"\0\0\xfe\xff", ("UTF-32 text", RECODE)),
];

fn refuse_by_signature(probe: &mut Probe) -> Result<Option<Layout>, OpenError> {
    let head = probe.head()?;
    let found = |&&(at, mark, _): &&(usize, &[u8], _)| {
        // Prose may start with "BZh", but does not go on as those formats do.
        head.bytes.get(at..at + mark.len()) == Some(mark)
            && !(mark.is_ascii() && head.is_printable())
    };
    let verdict = if is_git_lfs_pointer(&head.bytes) {
        Some(("a Git LFS pointer", "run `git lfs pull` to fetch the data"))
    } else if is_pdf(&head.bytes) {
        Some(("a PDF file", "extract its text first"))
    } else {
        SIGNATURES.iter().find(found).map(|&(.., verdict)| verdict)
    };
    verdict.map_or(Ok(None), |verdict| Err(verdict.into()))
}

/// Prose may start with "%PDF-1.7" too, but does not end its line there.
fn is_pdf(head: &[u8]) -> bool {
    let Some([b'1'..=b'9', b'.', b'0'..=b'9', rest @ ..]) = head.strip_prefix(b"%PDF-") else {
        return false;
    };
    matches!(rest, [b'\r' | b'\n', ..] | [b' ', b'\r' | b'\n' | b'%', ..])
}

/// A decoder's allocation failed. That is the machine's fault, so it is never a bad record.
pub fn no_memory(file: &Object) -> Error {
    let path = file.path.display();
    error!(System, "no memory to decompress {path}: raise the limit on memory, or lower workers")
}
