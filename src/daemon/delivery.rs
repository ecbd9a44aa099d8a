//! A reader's ring: its size, and the batches written into it.

use std::os::fd::{AsFd, OwnedFd};

use super::lanes::Lanes;
use super::monitor::Monitor;
use super::streams::Grant;
use crate::batch::{Flat, HEADER_BYTES, Shape, expand, slot_bytes};
use crate::error::{Result, fail};
use crate::job::{ExpandOn, ReaderSettings};
use crate::ring::{About, Attached, Channel, Reply, RingWriter};
use crate::stream::{Batches, Delivery};

/// The default ring is about this large, so that eight ranks' rings stay in the processor's cache.
const RING_TARGET_BYTES: usize = 4 << 20;
const MAX_RING_BYTES: usize = 8 << 30;

/// Answers with a ring, and fills it until that fails or the reader leaves. `gpu` is the UUID of the
/// reader's GPU.
pub fn deliver(
    channel: &mut Channel,
    grant: &Grant,
    batches: Batches,
    reader: &ReaderSettings,
    gpu: Option<&str>,
    monitor: &Monitor,
) -> Result<()> {
    let stream = &*grant.stream;
    let largest = Shape::largest(reader, stream.job.seq_len);
    let (slots, slot_bytes) = ring_size(reader, largest, stream.sources.len())?;
    let (mut ring, descriptor) =
        RingWriter::create(slots, slot_bytes, reader.ring_backing, channel)?;
    let mut batches =
        monitor.watch_reader(batches, stream, reader, channel.peer_pid(), ring.memory.clone());
    let mut attached =
        Attached { ring: ring.memory.spec.clone(), device_slots: None, about: about(grant) };
    let answer = |attached, descriptors: [Option<OwnedFd>; 2]| {
        let descriptors: Vec<_> = descriptors.iter().flatten().map(AsFd::as_fd).collect();
        channel.send(&Reply::Attached(Box::new(attached)), &descriptors)
    };

    if reader.placement.expand_on == ExpandOn::DaemonGpu {
        let (lanes, exported) = Lanes::new(ring, reader, largest, gpu.unwrap_or("none"))?;
        attached.device_slots = lanes.device_slots();
        answer(attached, [descriptor, exported])?;
        return lanes.run(channel, batches);
    }
    answer(attached, [descriptor, None])?;
    loop {
        let delivery = batches.next(&|| {
            // It is asked before every wait for data.
            ring.wake_reader();
            channel.is_open()
        })?;
        let slot = ring.claim(channel)?;
        let payload = &mut ring.bytes(&slot)[HEADER_BYTES..];
        let payload_bytes = match (delivery.batch, reader.placement.expand_on) {
            (None, _) => 0,
            (Some(batch), ExpandOn::TrainerGpu) => batch.flatten(payload).bytes(),
            (Some(batch), _) => expand(batch, &reader.form, payload),
        };
        describe(&delivery, payload_bytes, ring.bytes(&slot));
        ring.publish_in_burst(slot);
    }
}

/// Writes a slot's header and note, around its payload.
pub fn describe(delivery: &Delivery, payload_bytes: usize, slot: &mut [u8]) {
    let mut header = delivery.header;
    header.payload_bytes = payload_bytes as u64;
    if let Some(note) = &delivery.note {
        let json = serde_json::to_vec(note).expect("a note is plain data");
        slot[HEADER_BYTES + payload_bytes..][..json.len()].copy_from_slice(&json);
        header.note_bytes = json.len() as u32;
    }
    slot[..size_of_val(&header)].copy_from_slice(bytemuck::bytes_of(&header));
}

fn ring_size(reader: &ReaderSettings, largest: Shape, sources: usize) -> Result<(usize, usize)> {
    let arrays_bytes = reader.form.bytes(largest);
    let payload_bytes = match reader.placement.expand_on {
        ExpandOn::TrainerGpu => Flat::max_bytes(largest),
        ExpandOn::DaemonGpu if reader.placement.is_on_gpu() => 0,
        _ => arrays_bytes,
    };
    let slot_bytes = slot_bytes(payload_bytes, sources);
    let by_size = (RING_TARGET_BYTES / slot_bytes.max(arrays_bytes)).clamp(4, 64);
    let slots = reader.slots.unwrap_or(by_size);
    if slots.saturating_mul(slot_bytes) > MAX_RING_BYTES {
        let limit = format!("a ring's limit is {} MiB", MAX_RING_BYTES >> 20);
        fail!(Settings, "{}", reader.form.too_large(largest, slots, &limit));
    }
    Ok((slots, slot_bytes))
}

fn about(Grant { stream, identity, .. }: &Grant) -> About {
    let sources = || stream.sources.iter();
    About {
        daemon_pid: std::process::id(),
        log: super::log::path(),
        workers: stream.workers(),
        identity: identity.clone(),
        seq_len: stream.job.seq_len,
        vocab_size: stream.tokenizer.vocab_size(),
        pad_id: stream.tokenizer.pad_id(),
        sources: sources().map(|source| source.name().to_owned()).collect(),
        files: sources().map(|source| source.file_count()).sum(),
        files_passed_over: sources().map(|source| source.passed_over()).sum(),
    }
}
