//! The choices that an input's first bytes make.

/// Takes the next byte. An input that has ended gives zeros.
pub fn byte(input: &mut &[u8]) -> u8 {
    input.split_off_first().copied().unwrap_or(0)
}

pub fn pick<T: Copy>(input: &mut &[u8], choices: &[T]) -> T {
    choices[usize::from(byte(input)) % choices.len()]
}

/// Takes the bytes up to the next `separator`, or all of them.
pub fn until<'a>(input: &mut &'a [u8], separator: &[u8]) -> &'a [u8] {
    let (part, rest) =
        input.split_at(memchr::memmem::find(input, separator).unwrap_or(input.len()));
    *input = rest.strip_prefix(separator).unwrap_or(rest);
    part
}
