//! Control tokens: those that begin and end documents and turns. Data that spells one only quotes
//! it, unless it was rendered before. See "Tokens that the data spells" in
//! docs/internals/tokenizers.md.

use std::fmt;
use std::ops::Range;
use std::sync::OnceLock;

use aho_corasick::{AhoCorasick, MatchKind};

use super::engine::{AddedToken, Engine, Quotes};
use super::error::RefusedText;
use crate::record::RecordError;
use crate::text::excerpt;

/// A token with one of these in its name is a tag, which an answer is meant to have.
const TAG_WORDS: [&str; 9] = [
    "think",
    "thought",
    "reason",
    "answer",
    "solution",
    "toolcall",
    "toolsep",
    "functioncall",
    "pythontag",
];
/// The names of turns' markers. DeepSeek and many tuned models do not mark theirs as special.
const TURN_NAMES: [&str; 9] =
    ["system", "user", "assistant", "imstart", "imend", "startofturn", "endofturn", "eot", "eotid"];

#[derive(Default)]
pub struct ControlTokens {
    /// The tokens, in order of id.
    tokens: Vec<ControlToken>,
    finder: Option<AhoCorasick>,
    /// Whether the model makes some of the tokens out of plain text, as T5's does.
    are_in_model: OnceLock<bool>,
}

struct ControlToken {
    id: u32,
    text: String,
    is_bos: bool,
    is_eos: bool,
    /// Whether it is one of those, or a turn's marker.
    has_role: bool,
}

/// The ids with which a tokenizer's documents may begin and end.
#[derive(Clone, Default)]
pub struct Bounds {
    pub bos: Vec<u32>,
    pub eos: Vec<u32>,
}

/// The control tokens that one text spells.
pub struct Spelled<'a> {
    text: &'a str,
    found: Vec<(&'a ControlToken, Range<usize>)>,
}

impl ControlTokens {
    /// A token that one of the chat `templates` writes is a control token too.
    pub fn of(engine: &Engine, bounds: &Bounds, templates: &[&str]) -> Self {
        let control = |token: &AddedToken| {
            let AddedToken { id, ref text, is_special } = *token;
            let (is_bos, is_eos) = (bounds.bos.contains(&id), bounds.eos.contains(&id));
            let name = name_of(text);
            let is_bracketed = text.starts_with(['<', '[']);
            let is_of_role = is_bos || is_eos || (is_bracketed && TURN_NAMES.contains(&&*name));
            let is_written = || is_bracketed && templates.iter().any(|it| it.contains(text));
            let is_tag = || TAG_WORDS.iter().any(|it| name.contains(it)) || is_paired(text, engine);
            // A word, a line break or a single sign is in every text, whatever else it stands for.
            let is_markup = text.chars().nth(1).is_some()
                && text.contains(|it: char| !it.is_alphanumeric() && !it.is_whitespace());
            (is_markup && (is_of_role || ((is_special || is_written()) && !is_tag()))).then(|| {
                ControlToken {
                    id,
                    text: text.clone(),
                    is_bos,
                    is_eos,
                    has_role: is_of_role || is_written(),
                }
            })
        };
        let mut tokens: Vec<_> = engine.added_tokens().filter_map(control).collect();
        tokens.sort_by_key(|token| token.id);
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.iter().map(|token| &token.text));
        let finder = Some(finder.expect("a tokenizer's file is too small to pass its limits"));
        Self { tokens, finder, are_in_model: OnceLock::new() }
    }

    pub fn has(&self, id: u32) -> bool {
        self.tokens.binary_search_by_key(&id, |token| token.id).is_ok()
    }

    pub fn spelled_in<'a>(&'a self, text: &'a str) -> Spelled<'a> {
        let found = self.finder.iter().flat_map(|finder| finder.find_iter(text));
        Spelled { text, found: found.map(|it| (&self.tokens[it.pattern()], it.range())).collect() }
    }

    /// Tells the engine to read the tokens around the `offsets` of a text as plain text.
    pub fn quotes<'a>(&self, engine: &Engine, offsets: &'a [usize]) -> Quotes<'a> {
        let is_in_model = |token: &ControlToken| {
            let (offsets, mut ids) = (self.spelled_in(&token.text).offsets(), Vec::new());
            let quotes = Quotes { offsets: &offsets, end_words: false };
            let outcome: Result<_, RefusedText> =
                engine.encode_quoting(&token.text, false, quotes, &mut ids);
            outcome.is_ok() && ids.contains(&token.id)
        };
        let are_in_model =
            || *self.are_in_model.get_or_init(|| self.tokens.iter().any(is_in_model));
        Quotes { offsets, end_words: !offsets.is_empty() && are_in_model() }
    }
}

impl Spelled<'_> {
    /// For each token, an offset inside it.
    pub fn offsets(&self) -> Vec<usize> {
        self.found.iter().map(|(_, at)| self.text.ceil_char_boundary(at.start + 1)).collect()
    }

    /// Whether there is no token but a BOS at the start and an EOS at the end.
    pub fn are_bounds(&self) -> bool {
        self.found
            .iter()
            .all(|(token, at)| (token.is_bos && self.starts(at)) || (token.is_eos && self.ends(at)))
    }

    /// Refuses a recipe's template that writes a control token, which would pass for a quote.
    pub fn refuse_if_written(&self) -> Result<(), RecordError> {
        refuse("writes", self.found.first().filter(|_| !self.are_bounds()).map(|it| it.0))
    }

    /// The id of the first token with one of the `offsets` that is no BOS, EOS or turn's marker, or
    /// that opens an answer.
    pub fn first_other(&self, offsets: &[usize]) -> Option<u32> {
        let mut found = self.found.iter().zip(self.offsets());
        let other = found.find(|((token, range), at)| {
            (!token.has_role || self.answer_after(range).is_some())
                && offsets.binary_search(at).is_ok()
        });
        other.map(|((token, _), _)| token.id)
    }

    /// Refuses a document or an answer that starts with a control token, or that one closes.
    pub fn refuse_if_rendered(&self) -> Result<(), RecordError> {
        // A template writes its marker right after the words. "cat <filename>" is no such text.
        let closes = |(token, at): &&(&ControlToken, Range<usize>)| {
            self.ends(at) && (token.is_eos || !self.text[..at.start].ends_with([' ', '/', '=']))
                || self.answer_after(at) == Some("")
        };
        refuse("starts with", self.first_at_start())?;
        refuse("ends with", self.found.last().filter(closes).map(|&(token, _)| token))
    }

    /// Refuses a message that is a whole turn with its markers. Any other is what someone wrote.
    pub fn refuse_if_turn(&self) -> Result<(), RecordError> {
        let opens = |token: &&ControlToken| {
            token.is_bos
                || !(token.is_eos || ["end", "eot"].iter().any(|it| token.text.contains(it)))
        };
        refuse("starts with", self.first_at_start().filter(opens).filter(|_| self.found.len() > 1))
    }

    /// The rest of the text, if a token is followed by the line with which templates open an answer.
    fn answer_after(&self, token: &Range<usize>) -> Option<&str> {
        ["assistant\n", "model\n"].iter().find_map(|role| self.text[token.end..].strip_prefix(role))
    }

    fn first_at_start(&self) -> Option<&ControlToken> {
        self.found.first().filter(|(_, at)| self.starts(at)).map(|&(token, _)| token)
    }

    fn starts(&self, token: &Range<usize>) -> bool {
        self.text[..token.start].trim_end().is_empty()
    }

    fn ends(&self, token: &Range<usize>) -> bool {
        self.text[token.end..].trim_start().is_empty()
    }
}

fn refuse(verb: &str, token: Option<&ControlToken>) -> Result<(), RecordError> {
    let Some(token) = token else { return Ok(()) };
    let token = excerpt(&token.text);
    Err(needs_setting(format_args!("{verb} the control token {token:?}")))
}

/// The error for data that has a `sign` of having been rendered.
pub fn needs_setting(sign: fmt::Arguments) -> RecordError {
    let cause = format!(
        "{sign}, so it looks already rendered: set split_special_tokens to false if the tokens that \
         the data spells are meant as tokens, or to true if they are plain text. An entry of data \
         can set its own"
    );
    RecordError::from(cause).never_skipped()
}

/// A token's letters, in lower case.
fn name_of(token: &str) -> String {
    token.chars().filter(char::is_ascii_alphabetic).map(|it| it.to_ascii_lowercase()).collect()
}

/// Whether a token is one half of a pair such as `<code>` and `</code>`.
fn is_paired(token: &str, engine: &Engine) -> bool {
    let other = match token.strip_prefix("</") {
        Some(rest) => format!("<{rest}"),
        None => token.replacen('<', "</", 1),
    };
    // `<s>` and `</s>` stay a BOS and an EOS in a model that has been given others.
    token.starts_with('<') && name_of(token) != "s" && engine.is_added(&other)
}
