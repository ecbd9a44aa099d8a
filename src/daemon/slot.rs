//! What a slot holds besides its payload.

use crate::batch::HEADER_BYTES;
use crate::stream::Delivery;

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
