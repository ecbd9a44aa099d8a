//! Finds the token at an offset of a text, from the size of each token in bytes or in characters.

/// The sizes of this many tokens are added up at once, which is quicker than noting each one's end.
const GROUP_TOKENS: usize = 32;

pub struct SizeSums<'a, Size> {
    ids: &'a [u32],
    /// The size of each id of the vocabulary. It is narrow, so that it fits the processor's cache.
    sizes: &'a [Size],
    /// Where each group of tokens starts, and where the last ends.
    starts: Vec<usize>,
}

impl<'a, Size: Copy + Into<usize>> SizeSums<'a, Size> {
    pub fn new(ids: &'a [u32], sizes: &'a [Size]) -> Self {
        let mut starts = Vec::with_capacity(ids.len() / GROUP_TOKENS + 2);
        let total = ids.chunks(GROUP_TOKENS).fold(0, |start, group| {
            starts.push(start);
            group.iter().fold(start, |end, &id| end + sizes[id as usize].into())
        });
        starts.push(total);
        Self { ids, sizes, starts }
    }

    pub fn total(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    /// The number of tokens that end before `offset`, and where the last of them ends.
    pub fn before(&self, offset: usize) -> (usize, usize) {
        let group = self.starts[1..].partition_point(|&end| end < offset);
        let (mut count, mut end) = (self.ids.len().min(group * GROUP_TOKENS), self.starts[group]);
        for &id in &self.ids[count..] {
            let next = end + self.sizes[id as usize].into();
            if next >= offset {
                break;
            }
            (count, end) = (count + 1, next);
        }
        (count, end)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn it_agrees_with_a_list_of_all_ends(ids in vec(0..4u32, 0..100), offset in 0..300usize) {
            let sizes = [0u8, 1, 2, 7];
            let end_of = |count| ids[..count].iter().map(|&id| usize::from(sizes[id as usize])).sum();
            let count = (1..=ids.len()).filter(|&count| offset > end_of(count)).count();
            let sums = SizeSums::new(&ids, &sizes);
            prop_assert_eq!(sums.before(offset), (count, end_of(count)));
            prop_assert_eq!(sums.total(), end_of(ids.len()));
        }
    }
}
