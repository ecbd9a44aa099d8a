//! The processor's optional instructions. They change the speed, and never a result.

/// Proof that the processor has AVX2, and the bit instructions that came with it.
#[derive(Clone, Copy)]
pub struct Avx2(());

/// Runs `work` as code for AVX2 if the processor has it. Only what is inlined into `work` gains, so
/// mark the closure and its hot functions `#[inline(always)]`.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce(Option<Avx2>) -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("popcnt")
    {
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        fn with_avx2<T>(work: impl FnOnce(Option<Avx2>) -> T) -> T {
            work(Some(Avx2(())))
        }
        // SAFETY: the processor has each of those features.
        return unsafe { with_avx2(work) };
    }
    work(None)
}

/// Starts to bring `item` into the processor's cache.
#[inline(always)]
pub fn prefetch<T>(item: &T) {
    let _address: *const T = item;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it changes nothing.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 processor has the instruction, and it changes nothing.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nostack, readonly));
    }
}

/// The positions of the ones in `mask`, from the lowest.
#[inline(always)]
pub fn ones(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lowest
    })
}
