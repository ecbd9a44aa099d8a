//! What a table's column holds, as far as its type tells.

#[derive(Clone, Copy, PartialEq)]
pub enum ValueShape {
    NestedText,
    NestedBytes,
    NestedNumbers,
    Text,
    /// Binary, or another type that JSON cannot hold.
    Bytes,
    Other,
}

impl ValueShape {
    /// The shape of a list or a struct whose members have these shapes.
    pub fn around(members: impl Iterator<Item = Self>) -> Self {
        let members = Vec::from_iter(members);
        let has = |shapes: [Self; 2]| shapes.iter().any(|shape| members.contains(shape));
        match (has([Self::Bytes, Self::NestedBytes]), has([Self::Text, Self::NestedText])) {
            (true, _) => Self::NestedBytes,
            (_, true) => Self::NestedText,
            _ => Self::NestedNumbers,
        }
    }

    pub fn is_nested(self) -> bool {
        matches!(self, Self::NestedText | Self::NestedBytes | Self::NestedNumbers)
    }
}
