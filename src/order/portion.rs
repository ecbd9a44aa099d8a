//! Equal shares of a whole, in exact arithmetic.

/// `part` of `parts` equal shares of `whole`, rounded down.
pub fn portion(whole: u64, part: u64, parts: u64) -> u64 {
    (u128::from(whole) * u128::from(part) / u128::from(parts)) as u64
}

/// Which of `parts` equal shares of `whole` holds `offset`. Past the end, it is the last.
pub fn portion_of(offset: u64, whole: u64, parts: u64) -> u64 {
    let part = ((u128::from(offset) + 1) * u128::from(parts) - 1) / u128::from(whole.max(1));
    part.min((parts - 1).into()) as u64
}
