//! A reader's ring: its size, and the batches written into it.

use std::os::fd::{AsFd, OwnedFd};

use super::gpu_delivery::GpuDelivery;
use super::monitor::Monitor;
use super::served::StreamHold;
use super::slot::describe;
use crate::batch::{Flat, HEADER_BYTES, MOST_BATCHES_AHEAD, Shape, expand, slot_bytes};
use crate::error::{Result, fail};
use crate::job::{ExpandOn, Job, ReaderSettings};
use crate::protocol::{About, Attached, Channel, Event, Reply, Request, Wait};
use crate::ring::{Memory, RingWriter};
use crate::stream::{Batches, Continuation};
use crate::sync::Waiter;

/// The default ring is about this large, so that eight ranks' rings stay in the processor's cache.
const RING_TARGET_BYTES: usize = 4 << 20;
/// A GPU reader's is larger, as its slots come and go in groups, and a group has a fixed cost. A named
/// ring stays small, because a container's /dev/shm may have only 64 MiB for all ranks.
const GPU_RING_TARGET_BYTES: usize = 24 << 20;
const MAX_RING_BYTES: usize = 8 << 30;

/// A rank's ring may always be this many tokens of the stream, and this many steps, ahead.
const LEAD_TOKENS: u64 = 1 << 24;
const LEAD_STEPS: u64 = 2;

/// Answers with a ring, and fills it until that fails or the reader leaves.
pub fn deliver(
    channel: &mut Channel,
    hold: &StreamHold,
    from: Continuation,
    reader: &ReaderSettings,
    request: &Request,
    monitor: &Monitor,
) -> Result<()> {
    let stream = &*hold.stream;
    let Continuation { position, repeats, warning, window, .. } = from;
    let mut batches = Batches::new(hold.stream.clone(), reader.clone(), position.clone(), window)?;
    let largest = Shape::largest(reader, stream.corpus.job.seq_len);
    let (slots, slot_bytes) = ring_size(reader, largest, stream.corpus.sources.len())?;
    // A named ring outlives a daemon that is killed before its client has opened it, and a client that
    // has asked to seek may not read for hours.
    if Memory::would_be_named(reader.ring_backing) {
        channel.send(&Reply::RingWhenReady, &[])?;
        wait_for_bell(channel)?;
    }
    let (mut ring, descriptor) =
        RingWriter::create(slots, slot_bytes, reader.ring_backing, channel)?;
    if reader.ranks() > 1 {
        let (steps, most_ready) = lead(reader, &stream.corpus.job, slots);
        ring.most_ready = most_ready;
        // One step is being dealt, and the slowest rank may be one behind this one's trainer.
        let taken_early = if reader.placement.is_on_gpu() {
            most_ready.min(MOST_BATCHES_AHEAD as u64)
        } else {
            0
        };
        batches.keep_windows_for(steps + 2 + taken_early.div_ceil(most_ready / steps));
    }
    let mut batches =
        monitor.watch_reader(batches, stream, reader, channel.peer_pid(), ring.memory.clone());
    let mut attached = Attached {
        ring: ring.memory.spec.clone(),
        device_slots: None,
        about: About::clone(&hold.about),
        position,
        repeats,
        warning: warning.filter(|_| reader.is_first_rank()),
    };
    // The first bell says that the reader wants a batch. Until then it may yet move, so nothing is read.
    let mut answer = |attached, descriptors: [Option<OwnedFd>; 2]| {
        let descriptors: Vec<_> = descriptors.iter().flatten().map(AsFd::as_fd).collect();
        channel.send(&Reply::Attached(Box::new(attached)), &descriptors)?;
        wait_for_bell(channel)
    };

    if reader.placement.expand_on == ExpandOn::DaemonGpu {
        let (on_gpu, exported) =
            GpuDelivery::new(ring, reader, largest, request.gpu.as_deref().unwrap_or("none"))?;
        attached.device_slots = on_gpu.device_slots();
        answer(attached, [descriptor, exported])?;
        return on_gpu.run(channel, batches);
    }
    answer(attached, [descriptor, None])?;
    loop {
        let delivery = batches.next(&Writing { ring: &ring, channel })?;
        let slot = ring.claim(channel)?;
        let payload = &mut ring.bytes(&slot)[HEADER_BYTES..];
        let payload_bytes = match (delivery.batch, reader.placement.expand_on) {
            (None, _) => 0,
            (Some(batch), ExpandOn::TrainerGpu) => batch.flatten(&reader.form, payload).bytes(),
            (Some(batch), _) => expand(batch, &reader.form, payload),
        };
        describe(&delivery, payload_bytes, ring.bytes(&slot));
        ring.publish_in_burst(slot);
    }
}

/// The reader's thread while it writes batches into the ring itself.
struct Writing<'a> {
    ring: &'a RingWriter,
    channel: &'a Channel,
}

impl Waiter for Writing<'_> {
    fn is_wanted(&self) -> bool {
        self.channel.is_open()
    }

    /// A burst may have published batches without waking the reader.
    fn before_wait(&self) -> Result<()> {
        self.ring.wake_reader();
        Ok(())
    }
}

fn ring_size(reader: &ReaderSettings, largest: Shape, sources: usize) -> Result<(usize, usize)> {
    let arrays_bytes = reader.form.bytes(largest);
    let payload_bytes = match reader.placement.expand_on {
        ExpandOn::TrainerGpu => Flat::max_bytes(&reader.form, largest),
        ExpandOn::DaemonGpu if reader.placement.is_on_gpu() => 0,
        _ => arrays_bytes,
    };
    let is_large = reader.placement.is_on_gpu() && !Memory::would_be_named(reader.ring_backing);
    let target_bytes = if is_large { GPU_RING_TARGET_BYTES } else { RING_TARGET_BYTES };
    let slot_bytes = slot_bytes(payload_bytes, sources);
    let by_size = (target_bytes / slot_bytes.max(arrays_bytes)).clamp(4, 64);
    let slots = reader.slots.unwrap_or(by_size);
    if slots.saturating_mul(slot_bytes) > MAX_RING_BYTES {
        let limit = format!("a ring's limit is {} MiB", MAX_RING_BYTES >> 20);
        fail!(Settings, "{}", reader.form.too_large(largest, slots, &limit));
    }
    Ok((slots, slot_bytes))
}

fn wait_for_bell(channel: &mut Channel) -> Result<()> {
    match channel.receive(Wait::FOREVER)? {
        Event::Bell => Ok(()),
        _ => fail!(System, "the reader has left"),
    }
}

/// How many steps a rank's ring may be ahead of its trainer, and how many batches those are.
///
/// The ranks of a run step together, but their rings fill at different times. They share their
/// windows only if each keeps those that its ring spans, so that span must be small.
fn lead(reader: &ReaderSettings, job: &Job, slots: usize) -> (u64, u64) {
    // Under a ramp the smallest steps count, as the ring spans the most of those.
    let ramp = reader.step_sizes.in_full_rows(job.seq_len);
    let rows = u64::from(ramp.sizes().fold(u32::MAX, u32::min));
    let (batches, tokens) = (reader.batches_of(rows), rows * u64::from(job.seq_len));
    let affordable = (job.shuffle_tokens.max(LEAD_TOKENS) / tokens).max(LEAD_STEPS);
    let steps = (slots as u64).div_ceil(batches).min(affordable);
    (steps, steps * batches)
}
