//! A slot that has left the ring, and the check that its parts lie inside it.

use std::ptr::NonNull;

use crate::batch::{HEADER_BYTES, Header, Note};
use crate::error::{Error, Result, error};
use crate::job::MAX_SEQ_LEN;
use crate::ring::HeldSlot;

/// A slot that has left the ring and that the caller has not seen.
pub(super) struct Taken {
    pub slot: HeldSlot,
    pub header: Header,
    pub note: Option<Note>,
}

pub(super) fn damaged() -> Error {
    error!(System, "the ring is damaged: was a batch written past its end?")
}

impl Taken {
    /// Reads a slot's header and note, and checks that its parts lie inside it.
    pub fn read(slot: HeldSlot) -> Result<Self> {
        // SAFETY: the slot is held, and nobody has been given a pointer into it yet.
        let bytes = unsafe { slot.bytes().as_ref() };
        let header: Header = bytemuck::pod_read_unaligned(&bytes[..size_of::<Header>()]);
        let (rows, width) = (u64::from(header.shape.rows), u64::from(header.shape.width));
        let is_possible = width <= MAX_SEQ_LEN && rows * width <= i32::MAX as u64;
        let rest =
            bytes[HEADER_BYTES..].get(header.payload_bytes as usize..).filter(|_| is_possible);
        let note = match rest.and_then(|rest| rest.get(..header.note_bytes as usize)) {
            None => return Err(damaged()),
            Some([]) => None,
            Some(json) => Some(serde_json::from_slice(json).map_err(|_| damaged())?),
        };
        Ok(Self { slot, header, note })
    }

    /// All of the slot after its header.
    pub fn room(&self) -> NonNull<[u8]> {
        let bytes = self.slot.bytes();
        // SAFETY: a slot is at least a page, so it is longer than its header.
        let start = unsafe { bytes.cast::<u8>().add(HEADER_BYTES) };
        NonNull::slice_from_raw_parts(start, bytes.len() - HEADER_BYTES)
    }
}
