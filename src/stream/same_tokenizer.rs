//! Whether a state's positions count the tokens of a stream's tokenizer.
//!
//! Equal digests are not the test. A state of 0.1 may gain a chat template, older releases made
//! other digests, and a digest covers the template only over data that has examples. So only the
//! daemon can tell, and it does so here.

use std::sync::Arc;

use super::windows::Stream;
use crate::error::{Error, Result, error};
use crate::state::SavedBy;
use crate::tokenize::Tokenizer;

impl Stream {
    /// Whether a digest that was saved over this stream's data is that of its tokenizer.
    pub(super) fn has_tokenizer(&self, saved_by: &SavedBy, digest: &str) -> bool {
        is_of(&self.corpus.tokenizer, saved_by, digest)
    }

    /// The same for a replan, in which the data may have changed. `for_former_data` gives this job's
    /// tokenizer as it is fitted to the state's data.
    pub(super) fn check_tokenizer(
        &self,
        saved_by: &SavedBy,
        digest: &str,
        for_former_data: impl FnOnce() -> Result<Arc<Tokenizer>>,
    ) -> Result<()> {
        let fits =
            self.has_tokenizer(saved_by, digest) || is_of(&*for_former_data()?, saved_by, digest);
        if fits { Ok(()) } else { Err(other_tokenizer()) }
    }

    /// Fails if the data of the `former` stream has brought another tokenizer, as prepared data can.
    pub(super) fn check_tokenizer_stays(&self, former: &Self) -> Result<()> {
        let (was, is) = (&former.corpus, &self.corpus);
        let differs =
            was.has_examples == is.has_examples && was.tokenizer.digest() != is.tokenizer.digest();
        if differs { Err(other_tokenizer()) } else { Ok(()) }
    }
}

fn is_of(tokenizer: &Tokenizer, saved_by: &SavedBy, digest: &str) -> bool {
    tokenizer.digests().include(digest, saved_by.release())
}

fn other_tokenizer() -> Error {
    error!(
        State,
        "the state cannot be replanned, as the tokenizer differs (its files, bos, eos, pad_id, \
         split_special_tokens, chat_template or train_on), and its positions count the old one's tokens. \
         Restore that, or start without the state"
    )
}
