//! Whether a template's loss teaches a model to stop.
//!
//! Adding a stop token would make the ids differ from those of transformers, so the user is warned.

use super::offsets::SpecialTexts;
use super::template::TrainedText;

/// The tokens that can end generation.
pub struct Stops<'a> {
    pub specials: &'a SpecialTexts,
    /// The EOS, which a tokenizer need not mark as special.
    pub eos: Option<&'a str>,
}

impl Stops<'_> {
    /// Says how to correct the template, if the last answer's loss has no stop token. `last_words`
    /// end the answers of the rendered conversation.
    pub fn warning(&self, (text, spans): &TrainedText, last_words: &[String]) -> Option<String> {
        let (last_word, earlier_words) = last_words.split_last()?;
        let (span, at) = (spans.iter().rev())
            .find_map(|span| Some((span, span.start + text[span.clone()].rfind(last_word)?)))?;
        if self.first_in(&text[at + last_word.len()..span.end]).is_some() {
            return None;
        }
        // Where a template closes no turn, the token that opens the next one stops the model.
        let after_earlier = earlier_words.last().and_then(|word| text[..at].rsplit_once(word));
        let opener = after_earlier.and_then(|(_, after)| self.first_in(after));
        let change = match (self.first_in(&text[span.end..]), opener) {
            (Some(stop), _) => format!("in which {{% endgeneration %}} comes after {stop}"),
            (None, Some(stop)) => format!(
                "that ends with: {{%- if messages[-1].role == 'assistant' and not \
                 messages[-1].tool_calls %}}{stop}{{% endif %}}"
            ),
            (None, None) => "that ends each answer with {{ eos_token }}".to_owned(),
        };
        Some(format!(
            "is used with a chat template that puts no stop token in the loss of a conversation's \
             last answer, so the model will not learn to stop there. Set chat_template to a copy \
             {change}"
        ))
    }

    fn first_in<'t>(&self, text: &'t str) -> Option<&'t str> {
        text.char_indices().find_map(|(at, _)| {
            let eos = self.eos.filter(|eos| text[at..].starts_with(eos)).map(str::len);
            Some(&text[at..at + self.specials.length_at_start(&text[at..]).or(eos)?])
        })
    }
}
