//! What a trainer needs to tell whether the tokenizer that it saves is the one that it trains on.

use serde::{Deserialize, Serialize};

use super::tokenizer::Tokenizer;

/// Text on which tokenizers with one vocabulary are known to differ: in digits, spaces, case,
/// contractions and normal forms.
const SAMPLE: &str = "The Keeper's log, 1234567:  x =  12\n\n3. It ISN'T\tlate\r\n    \
                      cafe\u{301} naïve ﬁn Straße 你好 мир 🌊 a_b/c.d(e) ";
/// Added tokens come last in a vocabulary, so the sample also spells this many of the last ids.
const LAST_IDS: u32 = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Portrait {
    /// A text and its ids, with no special tokens around them. A job of token ids has none.
    sample: Option<(String, Vec<u32>)>,
    /// The chat templates, if the job has examples.
    chat_template: Option<String>,
    tool_template: Option<String>,
}

impl Portrait {
    pub fn of(tokenizer: &Tokenizer) -> Self {
        let sample = tokenizer.engine.as_ref().and_then(|engine| {
            let size = engine.vocab_size();
            let last = Vec::from_iter(size.saturating_sub(LAST_IDS)..size);
            let (text, mut ids) = (format!("{SAMPLE}{}", engine.decode(&last)), Vec::new());
            engine.encode(&text, false, &mut ids).ok().map(|_| (text, ids))
        });
        let jinja = tokenizer.chat.as_ref().map(|chat| chat.jinja());
        Self {
            sample,
            chat_template: jinja.and_then(|jinja| jinja.usual.clone()),
            tool_template: jinja.and_then(|jinja| jinja.for_tools.clone()),
        }
    }
}
