//! The binary formats that are recognised only to be refused, each with its cure.

use super::names::has_extension;
use super::refusal::{CONVERT, RECODE, Verdict};
use super::{Family, Guess, Layout, OpenError, Probe};
use crate::text::is_git_lfs_pointer;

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
