//! Tokenizers as their makers ship them, rewritten as the `tokenizer.json` that the engines read.
//! See "The makers' files" in docs/internals/tokenizers.md.

mod converted;
mod published;
mod ranks;
mod sentencepiece;
mod tekken;

use super::error::LoadError;
pub use converted::ConvertedFile;

/// What such a file is called in a folder. The first that is there is read.
pub const MAKERS_FILES: [&str; 6] = [
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    // The Python client sends an `Encoding` object as this.
    "tiktoken.json",
];

#[derive(Clone, Copy, PartialEq)]
pub enum MakersFormat {
    SentencePiece,
    Tekken,
    /// A file with a token and its rank on each line, and nothing else.
    TiktokenRanks,
    TiktokenObject,
}

impl MakersFormat {
    /// The content decides, as Llama 2 and Llama 3 give one name to two kinds of file.
    pub fn of(file: &[u8]) -> Option<Self> {
        let is_tekken = || memchr::memmem::find(file, b"\"default_num_special_tokens\"").is_some();
        match file {
            _ if file.starts_with(b"{\"pat_str\":") => Some(Self::TiktokenObject),
            _ if file.trim_ascii_start().starts_with(b"{") => is_tekken().then_some(Self::Tekken),
            // These are the tags of the first piece and of its text.
            [0x0a, _, 0x0a, ..] => Some(Self::SentencePiece),
            _ => ranks::starts_as_ranks(file).then_some(Self::TiktokenRanks),
        }
    }

    /// `adds_bos` says whether a document starts with the BOS, if there is one.
    pub fn convert(self, file: &[u8], adds_bos: bool) -> Result<ConvertedFile, LoadError> {
        match self {
            Self::SentencePiece => sentencepiece::convert(file, adds_bos),
            Self::Tekken => tekken::read(file)?.convert(adds_bos),
            Self::TiktokenRanks => published::read(file)?.convert(adds_bos),
            Self::TiktokenObject => ranks::read_object(file)?.convert(adds_bos),
        }
    }
}
