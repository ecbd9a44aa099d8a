//! The lines that start within a range of a file's bytes.
//!
//! Every line starts in exactly one range, so ranges can be read in any order without an index.
//! Files are read, never mapped: a mapped file that shrinks raises SIGBUS.

use std::io;
use std::ops::Range;

use memchr::memchr;

use crate::error::Result;
use crate::format::{Chunk, Entry};
use crate::frozen::MAX_RECORD_BYTES;
use crate::storage::{Handle, Object};

/// Read past the range's end with the range itself, which usually finishes the last line.
const OVERSHOOT_BYTES: usize = 8 << 10;

/// Replaces the records of `chunk` by those lines.
pub fn read(file: &Object, range: Range<u64>, chunk: &mut Chunk) -> Result<()> {
    let (handle, size) = (file.open()?, file.size());
    // The byte before the range tells whether a line starts at its first byte.
    let origin = range.start.saturating_sub(1);
    let owned = (range.end.min(size) - origin) as usize;
    let mut bytes = Bytes { handle: &*handle, origin, size, buffer: &mut chunk.bytes, filled: 0 };
    let span = bytes.whole_lines(owned, range.start == 0);
    file.check_unchanged(&*handle)?;
    let Range { mut start, end } = span.map_err(|cause| file.read_error(cause))?;

    chunk.entries.clear();
    chunk.lines.clear();
    // A long line counts whole in the block where it starts, or a sample would misjudge its share.
    chunk.stored_bytes = (end - start) as u64;
    while start < end {
        let len = memchr(b'\n', &chunk.bytes[start..end]).unwrap_or(end - start);
        let line = (len <= MAX_RECORD_BYTES).then_some(start..start + len);
        chunk.entries.push((origin + start as u64, line.map_or(Entry::TooLong, Entry::Bytes)));
        start += len + 1;
    }
    Ok(())
}

/// A file's bytes from `origin` on, read as far as they are needed.
struct Bytes<'a> {
    handle: &'a dyn Handle,
    origin: u64,
    size: u64,
    /// Only grows, so that it is not zeroed again for each block.
    buffer: &'a mut Vec<u8>,
    filled: usize,
}

impl Bytes<'_> {
    /// The span of the buffer that holds the lines starting in its first `owned` bytes.
    fn whole_lines(&mut self, owned: usize, at_file_start: bool) -> io::Result<Range<usize>> {
        self.fill_to(owned + OVERSHOOT_BYTES)?;
        let start = match memchr(b'\n', &self.buffer[..owned - 1]) {
            _ if at_file_start => 0,
            Some(newline) => newline + 1,
            None => return Ok(0..0),
        };
        let mut searched = owned - 1;
        loop {
            if let Some(newline) = memchr(b'\n', &self.buffer[searched..self.filled]) {
                return Ok(start..searched + newline + 1);
            }
            searched = self.filled;
            // In a remote file a larger step would waste more bytes, and a smaller one more requests.
            let overshoot = (searched - owned) * 3 / 2 + OVERSHOOT_BYTES;
            self.fill_to((owned + overshoot).min(owned + MAX_RECORD_BYTES + 1))?;
            if self.filled == searched {
                return Ok(start..searched);
            }
        }
    }

    fn fill_to(&mut self, wanted: usize) -> io::Result<()> {
        let end = (wanted as u64).min(self.size - self.origin) as usize;
        if self.buffer.len() < end {
            self.buffer.reserve_exact(end - self.buffer.len());
            self.buffer.resize(end, 0);
        }
        let offset = self.origin + self.filled as u64;
        // A read that is not announced would fetch more than it needs.
        let _announced = self.handle.prefetch(offset..self.origin + end as u64);
        self.handle.read_at(&mut self.buffer[self.filled..end], offset)?;
        self.filled = end;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::format::text::decode::Coding;
    use crate::format::text::line_count;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn ranges_of_any_size_give_each_line_once(
            lengths in prop::collection::vec(prop_oneof![20 => 0..9usize, 1 => 17_000..40_000usize], 1..12),
            final_newline: bool,
            step in prop_oneof![1..12u64, 5_000..30_000u64],
        ) {
            let lines: Vec<_> = (b'a'..).zip(&lengths).map(|(byte, &len)| vec![byte; len]).collect();
            let mut content = lines.join(&b'\n');
            if final_newline || content.last().is_none_or(|&byte| byte == b'\n') {
                content.push(b'\n');
            }
            let step = step.max(content.len() as u64 / 200);
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("f"), &content).unwrap();
            let file = std::sync::Arc::new(crate::storage::Storage::default().find(folder.path().join("f")).unwrap().unwrap());

            let (mut found, mut chunk) = (Vec::new(), Chunk::default());
            for start in (0..file.size()).step_by(step as usize) {
                read(&file, start..start + step, &mut chunk).unwrap();
                for (offset, entry) in &chunk.entries {
                    let Entry::Bytes(line) = entry else { panic!("no line is too long") };
                    found.push(chunk.bytes[line.clone()].to_vec());
                    let counted = line_count::up_to(&file, Coding::default(), &[*offset]).unwrap()[0];
                    prop_assert_eq!((counted.line, counted.column), (found.len() as u64, 1));
                }
            }
            prop_assert_eq!(found, lines);
        }
    }
}
