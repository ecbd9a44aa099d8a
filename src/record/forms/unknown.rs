//! Whether a field that no form knows is content or metadata.
//!
//! The words of its name decide, if they say either. Otherwise prose is content, so that a name which
//! nobody foresaw is an error. That holds only among the loose fields of a prompt and its answer, and
//! on a turn. Whoever made a list of messages has chosen what belongs in it.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::notes::Notes;
use crate::record::error::RecordError;
use crate::record::example::{field, is_blank, items, pairs};
use crate::text::excerpt;

/// A text of this many words is prose. Few labels are as long.
const PROSE_WORDS: usize = 12;
/// So is one of this many that ends as a sentence does.
const SENTENCE_WORDS: usize = 3;
/// A string this long under the name of a medium is the medium itself, encoded.
const ENCODED_BYTES: usize = 512;

/// With one of these anywhere, a name is that of a judgement.
#[rustfmt::skip]
const VERDICTS: &[&str] = &[
    "score", "rating", "reward", "quality", "judge", "judgement", "judgment", "grade", "grader", "verdict",
    "eval", "evaluation", "evaluator", "critique", "feedback", "winner", "preference", "rejected",
];
/// With one of these anywhere, a name tells where the example is from, what it is, or how to check it.
#[rustfmt::skip]
const NOTES: &[&str] = &[
    "meta", "metadata", "info", "config", "setting", "usage", "log", "logprob", "header", "template", "artifact",
    "source", "origin", "original", "orig", "raw", "seed", "dataset", "url", "link", "citation", "author",
    "license", "licence", "copyright", "attribution", "disclaimer", "translation", "translated", "avatar", "profile",
    "category", "topic", "tag", "domain", "subject", "title", "description", "summary", "keyword", "label",
    "intent", "skill", "concept", "constraint", "difficulty",
    "note", "comment", "remark", "annotation", "annotator", "reviewer", "moderation", "safety", "reason", "error",
    "test", "check", "verification", "rubric", "criteria", "reference", "expected", "gold", "truth", "candidate",
];
/// These end a name and add nothing to it, as in `reasoning_trace`.
#[rustfmt::skip]
const ENDINGS: &[&str] = &[
    "content", "text", "trace", "chain", "process", "detail", "trajectory", "trajectorie", "list", "data",
    "definition", "schema", "spec", "prompt", "message", "msg", "instruction",
];
/// A name that ends in one of these is that of content.
#[rustfmt::skip]
const CONTENT: &[&str] = &[
    "reasoning", "thought", "thinking", "think", "cot", "scratchpad", "monologue", "context", "history",
];
/// The same, unless a judge has given them.
const REASONS: &[&str] = &["rationale", "explanation", "justification", "analysis"];
/// The same among loose fields. Beside messages, they are what those were made from.
#[rustfmt::skip]
const MATERIAL: &[&str] = &[
    "passage", "paragraph", "document", "doc", "article", "excerpt", "evidence", "background", "fact",
    "hint", "option", "choice", "step", "solution", "input", "prefix", "suffix",
    "sentence", "statement", "premise", "hypothesis", "claim", "snippet",
];
const ANSWERS: &[&str] = &["answer", "response", "output", "completion"];
const SYSTEMS: &[&str] = &["system", "sys", "developer"];
const TOOLS: &[&str] = &["tool", "function", "api"];
const MEDIA: &[&str] = &["image", "img", "photo", "picture", "screenshot", "audio", "video"];
const ENCODINGS: &[&str] = &["data", "list", "byte", "base"];
const ADDRESSES: &[&str] = &["url", "uri", "link", "path", "file", "filename", "name"];
#[rustfmt::skip]
const MEDIA_EXTENSIONS: &[&str] = &[
    "jpg", "jpeg", "png", "gif", "webp", "bmp", "tif", "tiff", "wav", "mp3", "flac", "ogg", "opus", "m4a",
    "mp4", "avi", "mov", "mkv", "webm",
];

/// Where a field stands.
#[derive(Clone, Copy, PartialEq)]
pub enum Beside {
    /// A list of messages, or whatever else is whole without it.
    Whole,
    /// A prompt and its answer.
    Pair,
    /// The content of a turn.
    Turn,
}

/// What a name says of its field.
#[derive(Clone, Copy, PartialEq)]
enum NameSense {
    Metadata,
    Content,
    Reasons,
    Tools,
    Medium,
    MediaFile,
    Nothing,
}

impl Beside {
    /// Whether a member of an `object` has content that `is_kept` does not find in the example.
    pub fn loses(
        self,
        object: &Value,
        (name, value): (&str, &Value),
        is_kept: &dyn Fn(&Value) -> bool,
    ) -> bool {
        if value.kind() == ValueKind::Bool || is_blank(value) {
            return false;
        }
        let naming = self.naming(name);
        if naming == NameSense::Metadata || (naming == NameSense::Nothing && self == Self::Whole) {
            return false;
        }
        let decoded = Notes::default().decoded(value);
        let is_content = match (naming, decoded.kind()) {
            // Beside a pair, a score is as likely to be of the reasons as to be explained by them.
            (NameSense::Reasons, _) if self != Self::Pair && has_verdict(object) => false,
            (NameSense::Content | NameSense::Reasons, _) => any_text(&decoded, &|it| !is_label(it)),
            (NameSense::Tools, _) => items(&decoded).any(|it| is_schema(&it)),
            (NameSense::Medium, _) => holds_medium(&decoded),
            (NameSense::MediaFile, _) => any_text(&decoded, &is_media_file),
            (_, ValueKind::Seq) => {
                return items(&decoded).any(|item| self.loses(object, (name, &item), is_kept));
            }
            (_, ValueKind::Map) => {
                let is_judged = has_verdict(&decoded);
                return pairs(&decoded).any(|(key, member)| {
                    let key = key.as_str().unwrap_or_default();
                    let explains =
                        matches!(Self::Whole.naming(key), NameSense::Content | NameSense::Reasons);
                    !(is_judged && explains) && self.loses(&decoded, (key, &member), is_kept)
                });
            }
            _ => value.as_str().is_some_and(is_prose),
        };
        is_content && !is_kept(value) && !is_kept(&decoded)
    }

    /// Whether a table's column of this `name` must be read for the account, if it has text.
    pub fn may_lose(self, name: &str) -> bool {
        match self.naming(name) {
            NameSense::Metadata => false,
            NameSense::Nothing => self != Self::Whole,
            _ => true,
        }
    }

    fn naming(self, name: &str) -> NameSense {
        let words = words_of(name);
        let is_in = |list: &[&str], word: &String| list.contains(&&**word);
        let has = |list| words.iter().any(|word| is_in(list, word));
        let head = words.iter().rposition(|word| !is_in(ENDINGS, word));
        let ends_in = |list| head.is_some_and(|at| is_in(list, &words[at]));
        let is_system = ends_in(SYSTEMS) && head == Some(0) && words.len() > 1;
        let is_option = matches!(name.as_bytes(), [b'A'..=b'E']);
        let is_second_text = ends_in(ANSWERS) || ["message", "question", "prompt"].contains(&name);
        let is_material = match self {
            Self::Whole => false,
            Self::Pair => ends_in(MATERIAL) || is_option,
            Self::Turn => ends_in(MATERIAL) || is_second_text,
        };
        match () {
            () if name.starts_with('_') || has(VERDICTS) => NameSense::Metadata,
            () if has(MEDIA) && ends_in(ADDRESSES) && is_in(MEDIA, &words[0]) => {
                NameSense::MediaFile
            }
            () if words == ["reason"] => NameSense::Reasons,
            () if has(NOTES) => NameSense::Metadata,
            () if words
                .iter()
                .rfind(|it| !is_in(ENCODINGS, it))
                .is_some_and(|it| is_in(MEDIA, it)) =>
            {
                NameSense::Medium
            }
            () if ends_in(CONTENT) || is_system || is_material => NameSense::Content,
            () if ends_in(REASONS) => NameSense::Reasons,
            () if ends_in(TOOLS) => NameSense::Tools,
            () => NameSense::Nothing,
        }
    }
}

/// Refuses an `object` of which only the members that are `read` reach the template, if the name of
/// another says that it is content.
pub fn refuse_other_members(
    object: &Value,
    is_read: impl Fn(&str) -> bool,
    notes: &Notes,
) -> Result<(), RecordError> {
    pairs(object).try_for_each(|(key, value)| {
        let name = key.as_str().unwrap_or_default();
        if is_read(name) || !Beside::Whole.loses(object, (name, &value), &|_| false) {
            return Ok(());
        }
        let name = excerpt(name);
        notes
            .allow_loss(&name, format_args!("has {name:?}, which is not read: move it into a text"))
    })
}

/// Whether the column `name` is needed to tell what one of the `others` holds.
pub fn may_judge(name: &str, others: &[&str]) -> bool {
    is_verdict(name) && others.iter().any(|it| Beside::Whole.naming(it) == NameSense::Reasons)
}

pub fn names_medium(name: &str) -> bool {
    Beside::Whole.naming(name) == NameSense::Medium
}

/// Whether a name is one of the `read` ones with a language's code, as `output_en` is, or that of
/// another answer where the user `has_chosen` one.
pub fn is_alternative(name: &str, read: &[&str], has_chosen: bool) -> bool {
    let words = words_of(name);
    let is_translation = |(language, rest): (&String, &[String])| {
        (language.len() == 2 || language == "english") && read.iter().any(|it| words_of(it) == rest)
    };
    let is_answer = || {
        Beside::Pair.naming(name) == NameSense::Nothing
            && words.iter().any(|it| ANSWERS.contains(&&**it))
    };
    [words.split_first(), words.split_last()].into_iter().flatten().any(is_translation)
        || (has_chosen && is_answer())
}

/// The words of a name, in lower case and without a plural's ending. Numbers and single letters only
/// tell fields of one kind apart.
pub fn words_of(name: &str) -> Vec<String> {
    let (letters, mut spaced) = (Vec::from_iter(name.chars()), String::new());
    for (at, letter) in letters.iter().enumerate() {
        let is_lower = |at: usize| letters.get(at).is_some_and(|it| it.is_lowercase());
        if letter.is_uppercase() && is_lower(at.wrapping_sub(1)) && is_lower(at + 1) {
            spaced.push(' ');
        }
        spaced.extend(letter.to_lowercase());
    }
    let singular = |word: &str| match word.strip_suffix('s') {
        Some(stem) if !stem.ends_with(['s', 'i', 'y']) || stem == "api" => stem.to_owned(),
        _ => word.to_owned(),
    };
    spaced.split(|c: char| !c.is_alphabetic()).filter(|it| it.len() > 1).map(singular).collect()
}

fn has_verdict(object: &Value) -> bool {
    pairs(object).any(|(key, value)| !is_blank(&value) && key.as_str().is_some_and(is_verdict))
}

fn is_verdict(name: &str) -> bool {
    words_of(name).iter().any(|word| VERDICTS.contains(&&**word))
}

fn any_text(value: &Value, is_it: &dyn Fn(&str) -> bool) -> bool {
    match value.kind() {
        ValueKind::Seq => items(value).any(|item| any_text(&item, is_it)),
        ValueKind::Map => pairs(value).any(|(_, member)| any_text(&member, is_it)),
        _ => value.as_str().is_some_and(is_it),
    }
}

/// Whether a text is one word, an id or an address.
fn is_label(text: &str) -> bool {
    let text = text.trim();
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-./:#@".contains(&byte);
    text.bytes().all(is_plain) || (text.contains("://") && !text.contains(char::is_whitespace))
}

/// Scripts without spaces have about two letters to a word, of three bytes each.
fn is_prose(text: &str) -> bool {
    let words = |piece: &str| {
        let wide = piece.chars().filter(|it| it.len_utf8() > 2 && it.is_alphabetic()).count();
        let word = piece.trim_matches(|c: char| !c.is_alphanumeric());
        let is_word = !word.is_empty() && word.chars().all(char::is_alphabetic);
        (wide / 2).max(usize::from(is_word))
    };
    let is_sentence = text.trim_end().ends_with(['.', '?', '!', '。', '？', '！']);
    let least = if is_sentence { SENTENCE_WORDS } else { PROSE_WORDS };
    text.split_whitespace().map(words).sum::<usize>() >= least
}

fn is_schema(tool: &Value) -> bool {
    ["function", "description", "parameters"].iter().any(|key| field(tool, key).is_some())
}

/// A string may just name a container's image. Of a table's media, only their number is read.
fn holds_medium(value: &Value) -> bool {
    match value.as_str() {
        Some(text) => {
            text.len() >= ENCODED_BYTES || text.starts_with("http") || is_media_file(text)
        }
        None => value.is_true(),
    }
}

fn is_media_file(text: &str) -> bool {
    let path = text.split('?').next().unwrap_or_default();
    let extension = path.rsplit_once('.').map_or("", |it| it.1.trim_end());
    text.starts_with("data:")
        || MEDIA_EXTENSIONS.iter().any(|it| it.eq_ignore_ascii_case(extension))
}
