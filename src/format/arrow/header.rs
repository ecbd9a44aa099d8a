//! One message of an Arrow file: an optional `0xFFFFFFFF`, the length of its header, the header, and
//! a body.

use arrow_buffer::{Buffer, MutableBuffer};
use arrow_ipc::{Message, root_as_message};

use crate::format::guard::{Fault, no_memory};
use crate::frozen::{MAX_ARROW_BATCH_BYTES, MAX_ARROW_HEADER_BYTES};
use crate::storage::Object;

pub const CONTINUATION: &[u8] = &[0xff; 4];

/// One read of this size gets the whole header of a batch of some twenty columns.
pub const USUAL_HEADER_BYTES: u64 = 2 << 10;

pub struct ArrowHeader {
    bytes: Vec<u8>,
    pub body_offset: u64,
}

impl ArrowHeader {
    /// The header at `offset`, or `None` at the end of a stream.
    pub fn read(file: &Object, offset: u64) -> Result<Option<Self>, Fault> {
        let left = file.size().checked_sub(offset).ok_or_else(cut_off)?;
        if left == 0 {
            return Ok(None);
        }
        let first = read(file, offset, left.min(USUAL_HEADER_BYTES))?;
        let rest = first.strip_prefix(CONTINUATION).unwrap_or(&first);
        let (len, rest) = rest.split_first_chunk().ok_or_else(cut_off)?;
        let (len, start) = (u32::from_le_bytes(*len), offset + (first.len() - rest.len()) as u64);
        let bytes = match rest.get(..len as usize) {
            Some(bytes) => bytes.to_vec(),
            None => read(file, start, len.into())?,
        };
        Ok((len > 0).then_some(Self { bytes, body_offset: start + u64::from(len) }))
    }

    pub fn message(&self) -> Result<Message<'_>, Fault> {
        root_as_message(&self.bytes).map_err(|_| damage("a header is inconsistent"))
    }

    pub fn end(&self, file: &Object) -> Result<u64, Fault> {
        let end = self.body_offset.checked_add(self.message()?.bodyLength() as u64);
        end.filter(|&end| end <= file.size()).ok_or_else(cut_off)
    }

    pub fn body(
        &self,
        file: &Object,
        rows: Option<arrow_ipc::RecordBatch>,
    ) -> Result<Buffer, Fault> {
        let too_large = || {
            let limit = MAX_ARROW_BATCH_BYTES >> 30;
            damage(&format!("the batch is larger than {limit} GiB: write smaller ones"))
        };
        let len = self.end(file)? - self.body_offset;
        if len > MAX_ARROW_BATCH_BYTES {
            return Err(too_large());
        }
        let _in_parallel = file.prefetch(self.body_offset..self.body_offset + len);
        let body = MutableBuffer::try_from_len_zeroed(len as usize);
        let mut body = body.map_err(|_| Fault::Machine(no_memory(file)))?;
        file.read_at(&mut body, self.body_offset).map_err(Fault::Machine)?;
        // The library allocates whatever a compressed buffer claims to hold.
        let compressed = rows.filter(|it| it.compression().is_some()).and_then(|it| it.buffers());
        let claims = compressed.into_iter().flatten().filter(|buffer| buffer.length() > 0);
        let claims =
            claims.filter_map(|buffer| body.get(buffer.offset() as usize..)?.first_chunk());
        let bytes = claims.map(|claim| i64::from_le_bytes(*claim).max(0) as u64);
        match bytes.fold(0, u64::saturating_add) > MAX_ARROW_BATCH_BYTES {
            true => Err(too_large()),
            false => Ok(body.into()),
        }
    }
}

/// Reads a header or a footer, whose length the file gives and so must be checked.
pub fn read(file: &Object, offset: u64, len: u64) -> Result<Vec<u8>, Fault> {
    if len > MAX_ARROW_HEADER_BYTES || offset + len > file.size() {
        return Err(cut_off());
    }
    let mut bytes = vec![0; len as usize];
    file.read_at(&mut bytes, offset).map_err(Fault::Machine)?;
    Ok(bytes)
}

pub fn cut_off() -> Fault {
    damage("a message ends outside the file")
}

pub fn damage(cause: &str) -> Fault {
    Fault::Damage(cause.to_owned())
}
