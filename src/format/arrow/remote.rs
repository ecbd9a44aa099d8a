//! The headers of a remote Arrow file, without a round trip for each in turn.
//!
//! A stream has no footer, so only a header tells where the next one is. Scouts therefore start at
//! several places, each looks for something like a header, and all follow their chains side by side.
//! A header counts only once the chain from the file's start leads to it, so a scout's mistake costs
//! only time.

use std::collections::HashMap;
use std::ops::Range;

use arrow_ipc::root_as_message;

use super::header::{ArrowHeader, CONTINUATION, USUAL_HEADER_BYTES};
use crate::format::guard::Fault;
use crate::storage::{Object, Prefetched, Prefetcher};

/// Batches smaller than this are fetched with their headers, in large ranges.
const SMALL_BATCH_BYTES: u64 = 64 << 10;
const MOST_SCOUTS: u64 = 64;
/// What all scouts search in one round trip.
const SEARCHED_BYTES: u64 = 8 << 20;
/// Messages start at multiples of this.
const ALIGNMENT: u64 = 8;

pub struct ArrowHeaders<'a> {
    file: &'a Object,
    /// The offsets that the footer lists. A stream has none.
    listed: &'a [u64],
    found: Option<HashMap<u64, ArrowHeader>>,
    ahead: Option<Prefetcher>,
}

struct Scout {
    /// What it has still to cover.
    span: Range<u64>,
    is_at_header: bool,
}

impl<'a> ArrowHeaders<'a> {
    pub fn new(file: &'a Object, listed: &'a [u64]) -> Self {
        Self { file, listed, found: None, ahead: None }
    }

    /// The header at `offset`, or `None` at the end of a stream.
    pub fn take(&mut self, offset: u64) -> Result<Option<ArrowHeader>, Fault> {
        match self.found.as_mut().and_then(|found| found.remove(&offset)) {
            Some(header) => Ok(Some(header)),
            None => ArrowHeader::read(self.file, offset),
        }
    }

    /// Fetches the later headers, on the guess that their batches are like this one.
    pub fn expect_more_like(&mut self, header: &ArrowHeader, at: Range<u64>) -> Result<(), Fault> {
        let (rest, batch_bytes) = (at.end..self.file.size(), at.end - at.start);
        if !self.file.is_remote() || self.found.is_some() {
            return Ok(());
        }
        if batch_bytes < SMALL_BATCH_BYTES {
            match &mut self.ahead {
                Some(ahead) => ahead.advance(rest.start),
                None => self.ahead = Prefetcher::start(self.file, rest, SEARCHED_BYTES),
            }
            return Ok(());
        }
        self.ahead = None;
        let header_bytes = USUAL_HEADER_BYTES.max(2 * (header.body_offset - at.start));
        let (count, mut found) = ((rest.end - rest.start) / batch_bytes, HashMap::new());
        let scouts = count.isqrt().clamp(1, MOST_SCOUTS);
        let stride = batch_bytes.min(SEARCHED_BYTES / scouts).next_multiple_of(ALIGNMENT);
        if !self.listed.is_empty() {
            let later = self.listed.iter().filter(|&&offset| rest.contains(&offset));
            let scout = |&offset: &u64| Scout { span: offset..offset + 1, is_at_header: true };
            self.send(later.map(scout).collect(), 0, header_bytes, &mut found)?;
        } else if batch_bytes / stride < count / 2 {
            let share = (rest.end - rest.start).div_ceil(scouts).next_multiple_of(ALIGNMENT);
            let scout = |start: u64| Scout {
                span: start..rest.end.min(start + share),
                is_at_header: start == rest.start,
            };
            let all = rest.clone().step_by(share as usize).map(scout).collect();
            self.send(all, stride, header_bytes, &mut found)?;
        }
        self.found = Some(found);
        Ok(())
    }

    /// In each round trip a scout reads one header, or searches `stride` bytes for its first.
    fn send(
        &self,
        mut scouts: Vec<Scout>,
        stride: u64,
        header_bytes: u64,
        found: &mut HashMap<u64, ArrowHeader>,
    ) -> Result<(), Fault> {
        let wanted = |Scout { span, is_at_header }: &Scout| {
            let bytes = header_bytes + if *is_at_header { 0 } else { stride };
            span.start..self.file.size().min(span.start + bytes)
        };
        while !scouts.is_empty() {
            let _together: Prefetched =
                scouts.iter().map(|scout| self.file.prefetch(wanted(scout))).collect();
            for scout in &mut scouts {
                if !scout.is_at_header {
                    let at = self.search(wanted(scout), stride, header_bytes)?;
                    scout.span.start += at.unwrap_or(stride);
                    scout.is_at_header = at.is_some();
                }
                if scout.is_at_header {
                    scout.span.start = self.follow(scout.span.start, found)?.unwrap_or(u64::MAX);
                }
            }
            scouts.retain(|scout| !scout.span.is_empty());
        }
        Ok(())
    }

    /// Where something like a header starts within the first `stride` bytes of `range`.
    fn search(&self, range: Range<u64>, stride: u64, most: u64) -> Result<Option<u64>, Fault> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.read_at(&mut bytes, range.start).map_err(Fault::Machine)?;
        let message_at = |at: u64| {
            let rest = bytes.get(at as usize..)?.strip_prefix(CONTINUATION)?;
            let (len, rest) = rest.split_first_chunk()?;
            let len = Some(u32::from_le_bytes(*len)).filter(|&len| u64::from(len) <= most)?;
            root_as_message(rest.get(..len as usize)?).ok()?.header_as_record_batch()
        };
        Ok((0..stride).step_by(ALIGNMENT as usize).find(|&at| message_at(at).is_some()))
    }

    /// Notes the header at `offset`, and returns where the next one is. Damage only ends the scout,
    /// as it may have been misled.
    fn follow(
        &self,
        offset: u64,
        found: &mut HashMap<u64, ArrowHeader>,
    ) -> Result<Option<u64>, Fault> {
        match ArrowHeader::read(self.file, offset) {
            Ok(Some(header)) => {
                let end = header.end(self.file).ok();
                found.insert(offset, header);
                Ok(end)
            }
            Ok(None) | Err(Fault::Damage(_)) => Ok(None),
            Err(fault) => Err(fault),
        }
    }
}
