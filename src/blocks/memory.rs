//! Refusing a job that cannot fit, before the kernel kills its daemon or its decoders crawl.

use super::corpus::Corpus;
use crate::error::{Result, fail};

/// A decoder that was dropped for want of memory decodes its file again. Up to this size that is
/// merely slow.
const QUICK_SHARD_BYTES: u64 = 8 << 20;

/// Few texts have fewer tokens than one for this many bytes.
const BYTES_A_TOKEN: u64 = 4;

/// About what a token takes once more in a transformed piece.
const PIECE_BYTES: u64 = 5;

impl Corpus {
    /// A reader holds the window that it is in, and the next.
    pub fn check_windows_fit(&self) -> Result<()> {
        let (tokens, limit) = (2 * self.job.shuffle_tokens, self.budget.limit_bytes);
        let token_bytes = if self.tokenizer.vocab_size() > 1 << 16 { 4 } else { 2 };
        let token_bytes = token_bytes + if self.transform.is_some() { PIECE_BYTES } else { 0 };
        if tokens * token_bytes <= limit {
            return Ok(());
        }
        let bytes: u64 = self.sources.iter().map(|source| source.bytes_to_tokenize()).sum();
        let needed = tokens.min(bytes / BYTES_A_TOKEN) * token_bytes;
        if needed > limit {
            fail!(
                Settings,
                "windows of {} tokens need {} MiB, and this process can have {} MiB: \
                 lower shuffle_tokens to {} or less",
                self.job.shuffle_tokens,
                needed >> 20,
                limit >> 20,
                limit / 4 / token_bytes
            );
        }
        Ok(())
    }

    pub fn check_decoders_fit(&self) -> Result<()> {
        let shards = || self.sources.iter().filter(|source| source.lanes() > 0);
        let lanes: u64 = shards().map(|source| source.lanes() as u64).sum();
        let needed: u64 =
            shards().map(|it| it.lanes() as u64 * it.decoder_bytes(QUICK_SHARD_BYTES)).sum();
        let budget = self.budget.decoder_bytes();
        if needed > budget && lanes > 1 {
            fail!(
                Settings,
                "decoding {lanes} files at a time needs {} MiB, and decoders may have {} MiB, a quarter \
                 of this process's limit: lower shuffle_files to {}, or run `batchring prepare`",
                needed >> 20,
                budget >> 20,
                (budget / needed.div_ceil(lanes)).max(1)
            );
        }
        Ok(())
    }
}
