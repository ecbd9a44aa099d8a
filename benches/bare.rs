//! What `tokenizers` can do alone: read, parse and tokenize on every core, and no more.
//!
//! Usage: `bare TOKENIZER.json CORPUS.jsonl`. It prints the tokens, and the
//! seconds with the tokenizer's loading.

use std::borrow::Cow;
use std::error::Error;
use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use serde_json::Value;
use tokenizers::{EncodeOptions, Tokenizer};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const BLOCK_BYTES: usize = 256 << 10;

#[derive(serde::Deserialize)]
struct Record<'a> {
    #[serde(borrow)]
    text: Cow<'a, str>,
}

fn load(path: &str) -> Result<Tokenizer> {
    let mut json: Value = serde_json::from_slice(&std::fs::read(path)?)?;
    json["post_processor"] = Value::Null;
    tokenizers::canonicalize_value(&mut json)?;
    tokenizers::from_json(&json.to_string())
}

/// The tokens of the lines that start in the blocks that this thread gets.
fn work(corpus: &[u8], next_block: &AtomicUsize, tokenizer: &Tokenizer) -> Result<usize> {
    let line_from = |at: usize| match corpus.get(at.wrapping_sub(1)..) {
        Some(rest) => memchr::memchr(b'\n', rest).map_or(corpus.len(), |end| at + end),
        None => at.min(corpus.len()),
    };
    let mut tokens = 0;
    loop {
        let block = next_block.fetch_add(BLOCK_BYTES, Relaxed);
        if block >= corpus.len() {
            return Ok(tokens);
        }
        let lines = &corpus[line_from(block)..line_from(block + BLOCK_BYTES)];
        for line in simdutf8::basic::from_utf8(lines)?.lines() {
            let (record, mut ids) = (serde_json::from_str::<Record>(line)?, Vec::new());
            tokenizer.encode_into(&record.text, &EncodeOptions::default(), &mut ids)?;
            tokens += ids.len();
        }
    }
}

fn main() -> Result<()> {
    let [_, tokenizer, corpus] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: bare TOKENIZER.json CORPUS.jsonl".into());
    };
    let started = Instant::now();
    let tokenizer = load(tokenizer)?;
    // SAFETY: a benchmark's corpus does not change under it.
    let corpus = unsafe { memmap2::Mmap::map(&File::open(corpus)?) }?;
    let (cores, next_block) = (std::thread::available_parallelism()?.get(), AtomicUsize::new(0));
    let tokens = std::thread::scope(|scope| {
        let start = |_| scope.spawn(|| work(&corpus, &next_block, &tokenizer));
        let threads: Vec<_> = (0..cores).map(start).collect();
        threads.into_iter().map(|it| it.join().expect("it does not panic")).sum::<Result<usize>>()
    })?;
    println!("{tokens} {}", started.elapsed().as_secs_f64());
    // Freeing a tokenizer is no part of the work.
    std::process::exit(0)
}
