//! SentencePiece's normalizer. It takes the longest rule that fits, where `tokenizers` takes the
//! shortest and goes by graphemes.

use aho_corasick::{AhoCorasick, Anchored, Input, MatchKind, StartKind};

use super::file::NormalizerSpec;

const SPACE_MARK: &str = "\u{2581}";

pub struct SentenceNormalizer {
    /// The rules' left sides, as a double-array trie in the format of darts-clone.
    trie: Vec<u32>,
    /// Their right sides, each with a zero byte at its end.
    replacements: String,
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
        let (trie, replacements) = match spec.precompiled_charsmap.split_first_chunk() {
            Some((size, rest)) => rest.split_at_checked(u32::from_le_bytes(*size) as usize)?,
            None => Default::default(),
        };
        let space = if spec.escape_whitespaces() { SPACE_MARK } else { " " };
        let dummy = if spec.add_dummy_prefix() { space } else { "" };
        let mut finder = AhoCorasick::builder();
        finder.match_kind(MatchKind::LeftmostLongest).start_kind(StartKind::Anchored);
        let normalizer = Self {
            trie: trie.as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit)).collect(),
            replacements: str::from_utf8(replacements).ok()?.to_owned(),
            protected: finder.build(protected).ok()?,
            may_change: [false; 256],
            around: if space_is_suffix { ["", dummy] } else { [dummy, ""] },
            squeezes_spaces: spec.remove_extra_whitespaces(),
            space,
        };
        let may_change = std::array::from_fn(|byte| {
            let starts = |piece: &&str| piece.as_bytes()[0] == byte as u8;
            byte as u8 == b' '
                || normalizer.child(0, byte as u8).is_some()
                || protected.iter().any(starts)
        });
        Some(Self { may_change, ..normalizer })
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
            .or_else(|| self.longest_rule(text))
            .unwrap_or_else(|| unchanged(text.ceil_char_boundary(1)))
    }

    fn longest_rule(&self, text: &str) -> Option<(usize, &str)> {
        const HAS_LEAF: u32 = 1 << 8;
        let (mut node, mut longest) = (0, None);
        for (length, byte) in (1..).zip(text.bytes()) {
            let Some(child) = self.child(node, byte) else { break };
            node = child;
            if self.trie[node] & HAS_LEAF != 0 && text.is_char_boundary(length) {
                longest = Some((length, node));
            }
        }
        let (length, node) = longest?;
        let start = self.trie.get(self.base_of(node)?)? & (u32::MAX >> 1);
        Some((length, self.replacements.get(start as usize..)?.split('\0').next()?))
    }

    fn child(&self, node: usize, byte: u8) -> Option<usize> {
        const LABEL: u32 = (1 << 31) | 0xff;
        let child = self.base_of(node)? ^ usize::from(byte);
        (self.trie.get(child)? & LABEL == u32::from(byte)).then_some(child)
    }

    /// A node's children are at this place, XOR their bytes. Its value is at the place itself.
    fn base_of(&self, node: usize) -> Option<usize> {
        let unit = *self.trie.get(node)? as usize;
        Some(node ^ ((unit >> 10) << ((unit & (1 << 9)) >> 6)))
    }
}
