//! What a scanner finds in a piece of text.

/// What the first bytes of some text are, and how many of them.
#[derive(Debug)]
pub enum Scanned {
    /// Bytes between records.
    Skip(usize),
    /// Bytes of a record that goes on after them.
    Take(usize),
    /// The last bytes of a record.
    End(usize),
}
