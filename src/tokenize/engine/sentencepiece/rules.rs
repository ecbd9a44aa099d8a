//! The rules of SentencePiece's normalizer, which a converted `tokenizer.json` has too.

pub struct NormalizerRules {
    /// The rules' left sides, as a double-array trie in the format of darts-clone.
    trie: Vec<u32>,
    /// Their right sides, each with a zero byte at its end.
    replacements: String,
}

impl NormalizerRules {
    /// Returns `None` if they are damaged.
    pub fn read(charsmap: &[u8]) -> Option<Self> {
        let (trie, replacements) = match charsmap.split_first_chunk() {
            Some((size, rest)) => rest.split_at_checked(u32::from_le_bytes(*size) as usize)?,
            None => Default::default(),
        };
        Some(Self {
            trie: trie.as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit)).collect(),
            replacements: str::from_utf8(replacements).ok()?.to_owned(),
        })
    }

    pub fn any_starts_with(&self, bytes: &[u8]) -> bool {
        bytes.iter().try_fold(0, |node, &byte| self.child(node, byte)).is_some()
    }

    /// The length of the longest left side that `text` starts with, and what that becomes.
    pub fn longest(&self, text: &str) -> Option<(usize, &str)> {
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
