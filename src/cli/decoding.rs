//! Ids as text, also for data that is read with no tokenizer.

use crate::blocks::Corpus;
use crate::catalog::read_tokenizer;
use crate::error::{Result, fail};
use crate::job::{self, Job, Settings, TokenChoice};
use crate::storage::Storage;
use crate::tokenize::Tokenizer;

#[derive(clap::Args)]
pub struct DecodingArguments {
    /// The tokenizer that turns ids into text (default: the job's, or the one that prepared the data)
    #[arg(long, value_name = "TOKENIZER")]
    decode_with: Option<String>,
}

/// A tokenizer that is only for reading stays out of the job, whose fingerprint it would change.
pub struct TextDecoder<'a> {
    of_job: &'a Tokenizer,
    other: Option<Tokenizer>,
}

impl DecodingArguments {
    pub fn open(self, corpus: &Corpus) -> Result<TextDecoder<'_>> {
        let of_job = &*corpus.tokenizer;
        let other = match (self.decode_with, of_job.vocabulary()) {
            (Some(name), _) => Some(load(&name, corpus)?),
            (None, Some(prepared)) if !of_job.has_engine() => load(&prepared.name, corpus)
                .inspect_err(|cause| {
                    eprintln!("batchring: warning: {cause}. To see text, give --decode-with");
                })
                .ok(),
            _ => None,
        };
        Ok(TextDecoder { of_job, other })
    }
}

fn load(name: &str, corpus: &Corpus) -> Result<Tokenizer> {
    let mut settings = Settings::from_iter([("tokenizer".into(), name.into())]);
    job::anchor_paths(&mut settings, &job::working_folder())?;
    let tokenizer = settings["tokenizer"].as_str().map(str::to_owned);
    let job = Job {
        tokenizer,
        bos: TokenChoice::Auto,
        eos: TokenChoice::None,
        pad_id: None,
        ..corpus.job.clone()
    };
    let definition = read_tokenizer(&job, &Storage::default())?.expect("the job names one");
    let tokenizer = Tokenizer::build(&definition, &job)?;
    if let (Some(of_ids), Some(found)) = (corpus.tokenizer.vocabulary(), tokenizer.vocabulary())
        && of_ids.digest != found.digest
    {
        fail!(Settings, "the files of the tokenizer {name:?} are not those that made the ids");
    }
    Ok(tokenizer)
}

impl TextDecoder<'_> {
    pub fn has_text(&self) -> bool {
        self.tokenizer().has_engine()
    }

    /// It is empty if no tokenizer is known.
    pub fn text(&self, ids: &[u32]) -> String {
        self.tokenizer().decode(ids)
    }

    /// The text, or the ids if no tokenizer is known.
    pub fn text_or_ids(&self, ids: &[u32]) -> String {
        match self.has_text() {
            true => self.text(ids),
            false => Vec::from_iter(ids.iter().map(u32::to_string)).join(" "),
        }
    }

    fn tokenizer(&self) -> &Tokenizer {
        self.other.as_ref().unwrap_or(self.of_job)
    }
}
