//! Examples that would lose a trained token, which `overflow="auto"` refuses.

use crate::blocks::{Block, Corpus, Locator};
use crate::error::{Result, error};
use crate::format::Lookup;
use crate::job::{Overflow, Packing};

#[derive(Clone, Copy, Default)]
pub struct LongExamples {
    count: u64,
    /// The `seq_len` that holds every trained token of them all.
    needed: u32,
    first: Option<(usize, Locator)>,
}

impl LongExamples {
    /// Counts a document if it is one of them.
    pub fn add(&mut self, corpus: &Corpus, block: &Block, index: usize) {
        let (job, len) = (&corpus.job, block.document_len(index));
        let Some(last) = block.untrained(index, 0).last() else { return };
        // No first token has loss, so ids whose labels say only that are text.
        let is_example = corpus.has_examples || last.end > 1;
        let needed = if last.end == len && !job.has_pairs() { last.start } else { len };
        if is_example
            && needed > job.seq_len
            && job.packing != Packing::Crop
            && corpus.overflow(block, index) == Overflow::Auto
        {
            (self.count, self.needed) = (self.count + 1, self.needed.max(needed));
            self.first.get_or_insert((block.source, block.locator(index)));
        }
    }

    pub fn check(&self, corpus: &Corpus) -> Result<()> {
        let refusal = self.refusal(corpus).filter(|_| !corpus.job.cuts_examples);
        refusal.map_or(Ok(()), |message| Err(error!(Data, "{message}")))
    }

    /// Why the job cannot go on, if there are any.
    pub fn refusal(&self, corpus: &Corpus) -> Option<String> {
        let (Self { count, needed, .. }, (source, locator)) = (self, self.first?);
        let record = corpus.sources[source].describe(locator, Lookup::IfNear);
        if corpus.job.has_pairs() {
            return Some(format!(
                "of the pairs so far, {count} would not fit in a row of seq_len {}, starting with \
                 {record}. A row has both sides, each with the prompt, and seq_len={needed} would \
                 hold them. Or set overflow: \"drop\" leaves them out, and \"truncate\" cuts off their \
                 ends and stop tokens. A saved state resumes once it is set",
                corpus.job.seq_len
            ));
        }
        let count = if *count == 1 { "1 example".into() } else { format!("{count} examples") };
        let as_before = if corpus.has_examples { "truncate" } else { "split" };
        Some(format!(
            "{count} so far would lose trained tokens at seq_len {}, starting with {record}. \
             seq_len={needed} would hold them. Or set overflow, for the job or for that entry of \
             data: \"drop\" leaves them out, \"truncate\" cuts off their ends and stop tokens, and \
             \"split\" trains their ends without their prompts. A saved state resumes once it is \
             set, and overflow=\"{as_before}\" is what release 0.2 did to them",
            corpus.job.seq_len
        ))
    }
}
