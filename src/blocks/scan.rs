//! One source's blocks, for those who want documents and not rows.

use std::sync::Arc;

use super::block::Block;
use super::reader::{End, Feed, blocks_ahead};
use crate::error::Result;
use crate::state::WindowStart;
use crate::stream::Stream;
use crate::sync::{Patience, Promise};

/// One source's blocks, tokenized by the workers, for those who want documents and not rows.
pub struct Scan<'a> {
    feed: Feed<'a>,
    current: Option<Arc<Promise<Block>>>,
}

impl<'a> Scan<'a> {
    /// The first source's first pass in the first epoch, which without `shuffle` is in file order.
    pub fn new(stream: &'a Arc<Stream>) -> Self {
        Self::of_source(stream, 0)
    }

    pub fn of_source(stream: &'a Arc<Stream>, source: usize) -> Self {
        Self::part_of(stream, source, 0, None).expect("every pass has a start")
    }

    /// The part of the first source's pass from one waypoint up to another.
    pub fn between(stream: &'a Arc<Stream>, start: u64, end: Option<u64>) -> Result<Self> {
        Self::part_of(stream, 0, start, end)
    }

    fn part_of(
        stream: &'a Arc<Stream>,
        source: usize,
        start: u64,
        end: Option<u64>,
    ) -> Result<Self> {
        let mut window = WindowStart::of_epoch(0, stream.sources.len());
        window.sources[source].block = start;
        let feed = Feed::new(stream, source, &window, end.map_or(End::Pass, End::Waypoint))?;
        Ok(Self { feed, current: None })
    }

    /// The next block, or the error with which it stops the job.
    pub fn next(&mut self, patience: Patience) -> Result<Option<&Block>> {
        self.feed.fill(blocks_ahead(self.feed.stream, self.feed.source));
        self.feed.wait(patience)?;
        self.current = self.feed.pop();
        self.feed.fill(0.0);
        let Some(block) = self.current.as_deref().and_then(Promise::get) else { return Ok(None) };
        self.feed.check(block).map(|()| Some(block))
    }

    /// After `next`, the waypoint from which a new scan would go on; `None` at the end.
    pub fn next_waypoint(&self) -> Option<u64> {
        self.feed.current().map(|queued| queued.waypoint)
    }
}
