//! SentencePiece's normalizer. It takes the longest rule that fits, where `tokenizers` takes the
//! shortest and goes by graphemes.

use aho_corasick::{AhoCorasick, Anchored, Input, MatchKind, StartKind};

use super::file::NormalizerSpec;
use super::rules::NormalizerRules;
use crate::tokenize::engine::spaces::SPACE_MARK;

pub struct SentenceNormalizer {
    rules: NormalizerRules,
    /// The user-defined pieces, to which no rule applies.
    protected: AhoCorasick,
    /// For each byte, whether a rule or such a piece starts with it. A space counts too.
    may_change: [bool; 256],
    /// What goes before and after a text.
    around: [&'static str; 2],
    squeezes_spaces: bool,
    space: &'static str,
}

impl SentenceNormalizer {
    /// Returns `None` if the rules are damaged.
    pub fn new(spec: &NormalizerSpec, space_is_suffix: bool, protected: &[&str]) -> Option<Self> {
        let rules = NormalizerRules::read(&spec.precompiled_charsmap)?;
        let space = if spec.escape_whitespaces() { SPACE_MARK } else { " " };
        let dummy = if spec.add_dummy_prefix() { space } else { "" };
        let mut finder = AhoCorasick::builder();
        finder.match_kind(MatchKind::LeftmostLongest).start_kind(StartKind::Anchored);
        let may_change = std::array::from_fn(|byte| {
            let starts = |piece: &&str| piece.as_bytes()[0] == byte as u8;
            byte as u8 == b' '
                || rules.any_starts_with(&[byte as u8])
                || protected.iter().any(starts)
        });
        Some(Self {
            rules,
            protected: finder.build(protected).ok()?,
            may_change,
            around: if space_is_suffix { ["", dummy] } else { [dummy, ""] },
            squeezes_spaces: spec.remove_extra_whitespaces(),
            space,
        })
    }

    pub fn normalize(&self, text: &str) -> String {
        let mut normal = String::with_capacity(text.len() * 3 / 2);
        normal.push_str(self.around[0]);
        let (mut rest, mut drops_space, mut is_blank) = (text, self.squeezes_spaces, true);
        while !rest.is_empty() {
            let unchanged = rest.bytes().position(|byte| self.may_change[usize::from(byte)]);
            let unchanged = rest.floor_char_boundary(unchanged.unwrap_or(rest.len()));
            if unchanged > 0 {
                normal.push_str(&rest[..unchanged]);
                (rest, drops_space, is_blank) = (&rest[unchanged..], false, false);
                continue;
            }
            let (length, mut part) = self.first_part(rest);
            rest = &rest[length..];
            is_blank &= self.squeezes_spaces && part == " ";
            if drops_space {
                part = part.trim_start_matches(' ');
            }
            for letter in part.chars() {
                match letter {
                    ' ' => normal.push_str(self.space),
                    _ => normal.push(letter),
                }
                drops_space = self.squeezes_spaces && letter == ' ';
            }
        }
        if is_blank {
            return String::new();
        }
        if self.squeezes_spaces {
            normal.truncate(normal.trim_end_matches(self.space).len());
        }
        normal + self.around[1]
    }

    /// The length of what `text` starts with, and what that becomes.
    fn first_part<'a>(&'a self, text: &'a str) -> (usize, &'a str) {
        let unchanged = |length| (length, &text[..length]);
        let protected = self.protected.find(Input::new(text).anchored(Anchored::Yes));
        (protected.map(|piece| unchanged(piece.end())))
            .or_else(|| self.rules.longest(text))
            .unwrap_or_else(|| unchanged(text.ceil_char_boundary(1)))
    }
}
