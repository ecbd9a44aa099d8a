//! The tokens that teach a model to stop.
//!
//! Adding one would make the ids differ from those of transformers, so a template without is refused.

use std::ops::Range;

use super::offsets::SpecialTexts;

/// The tokens that can end generation.
pub struct Stops<'a> {
    pub specials: &'a SpecialTexts,
    /// The EOS, which a tokenizer need not mark as special.
    pub eos: Option<&'a str>,
}

impl Stops<'_> {
    pub fn first_in(&self, text: &str) -> Option<Range<usize>> {
        text.char_indices().find_map(|(at, _)| Some(at..at + self.length_at_start(&text[at..])?))
    }

    pub fn length_at_start(&self, text: &str) -> Option<usize> {
        let eos = || self.eos.filter(|eos| text.starts_with(eos)).map(str::len);
        self.specials.length_at_start(text).or_else(eos)
    }

    /// How to correct a template whose `text` has no stop token in the loss after one of its two
    /// `answers`.
    pub fn cure(&self, text: &str, answers: [&str; 2]) -> String {
        let after = |answer| {
            let rest = text.rsplit_once(answer)?.1;
            Some(&rest[self.first_in(rest)?])
        };
        let [earlier, last] = answers.map(after);
        let change = match (earlier, last) {
            (_, Some(stop)) => format!(
                "in which each answer is followed by {stop}, within any {{% generation %}} tags"
            ),
            // Where a template closes no turn, the token that opens the next one stops the model.
            (Some(stop), None) => format!(
                "that ends with: {{%- if messages[-1].role == 'assistant' and not \
                 messages[-1].tool_calls %}}{stop}{{% endif %}}"
            ),
            (None, None) => "that ends each answer with {{ eos_token }}".to_owned(),
        };
        format!(
            "the chat template puts no stop token of this tokenizer in the loss of an answer, so the \
             model would not learn to stop. To train without one, add {STOP_TOKEN:?} to \
             ignore_fields. Otherwise set chat_template to a copy {change}"
        )
    }
}

/// The name by which `ignore_fields` allows an answer without a stop token.
pub const STOP_TOKEN: &str = "stop_token";
