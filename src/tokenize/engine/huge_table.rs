//! Memory for a table that is read at random.
//!
//! With small pages most look-ups would also miss the processor's table of pages, and the table would
//! fall unevenly on its cache.

use std::alloc::{Layout, handle_alloc_error};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use memmap2::{Advice, MmapMut};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A slice in huge pages, where the system has them.
pub struct HugeTable<T> {
    memory: MmapMut,
    bytes: Range<usize>,
    entries: PhantomData<T>,
}

impl<T: Pod> HugeTable<T> {
    /// A lack of memory ends the process, as it does for a `Vec`.
    pub fn zeroed(len: usize) -> Self {
        // Only a whole and aligned page can be huge, and older kernels do not align a mapping.
        let size = len * size_of::<T>();
        let memory = MmapMut::map_anon(size.next_multiple_of(HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES);
        let lacking = Layout::array::<T>(len).unwrap_or(Layout::new::<T>());
        let memory = memory.unwrap_or_else(|_| handle_alloc_error(lacking));
        let start = memory.as_ptr().addr().wrapping_neg() % HUGE_PAGE_BYTES;
        let _ = memory.advise(Advice::HugePage);
        Self { memory, bytes: start..start + size, entries: PhantomData }
    }
}

impl<T: Pod> Deref for HugeTable<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.memory[self.bytes.clone()])
    }
}

impl<T: Pod> DerefMut for HugeTable<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.memory[self.bytes.clone()])
    }
}
