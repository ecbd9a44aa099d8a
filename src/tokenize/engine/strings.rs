//! Many strings in one buffer.

use super::alphabet;

#[derive(Default)]
pub struct Strings {
    /// The strings are UTF-8. They are kept as bytes so that nothing checks them again.
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Strings {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    #[inline]
    pub fn get(&self, index: usize) -> &[u8] {
        self.joined(index, 1)
    }

    pub fn get_str(&self, index: usize) -> &str {
        str::from_utf8(self.get(index)).expect("only UTF-8 is pushed")
    }

    /// All in turn. One check of the whole buffer is much quicker than one for each.
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        let all = simdutf8::basic::from_utf8(&self.bytes).expect("only UTF-8 is pushed");
        let mut start = 0;
        self.ends.iter().map(move |&end| &all[std::mem::replace(&mut start, end)..end])
    }

    /// `count` strings from `index` on, as one.
    #[inline]
    pub fn joined(&self, index: usize, count: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start..self.ends[index + count - 1]]
    }

    pub fn push(&mut self, string: &str) {
        self.bytes.extend_from_slice(string.as_bytes());
        self.ends.push(self.bytes.len());
    }

    /// Adds `word` as the byte-level alphabet spells it.
    pub fn push_spelled(&mut self, word: &[u8]) {
        let mut len = self.bytes.len();
        self.bytes.resize(len + 2 * word.len(), 0);
        for &byte in word {
            // Its characters have one byte or two. Writing two takes no branch on which.
            let code = u32::from(alphabet::char_of(byte));
            let first = std::hint::select_unpredictable(code < 0x80, code, 0xc0 | code >> 6);
            self.bytes[len..len + 2].copy_from_slice(&[first as u8, 0x80 | code as u8 & 0x3f]);
            len += 1 + usize::from(code >= 0x80);
        }
        self.bytes.truncate(len);
        self.ends.push(len);
    }
}
