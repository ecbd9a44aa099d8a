//! The pieces of a vocabulary, as a trie of their bytes in one array.

/// A node's child for a byte is at `base` plus that byte, if the node there has it as its `parent`.
#[derive(Clone, Copy)]
struct TrieNode {
    base: u32,
    parent: u32,
    value: u32,
}

const VACANT: u32 = u32::MAX;
/// The children of a node are put among this many of the last places, which bounds the search.
const OPEN_PLACES: usize = 512;

pub struct PieceTrie(Vec<TrieNode>);

impl PieceTrie {
    /// A node at which none of the `pieces` ends gets the value `none`. Returns `None` if a piece is
    /// empty or comes twice.
    pub fn new(mut pieces: Vec<(&[u8], u32)>, none: u32) -> Option<Self> {
        pieces.sort_unstable();
        let has_twins = pieces.array_windows().any(|[one, next]| one.0 == next.0);
        if has_twins || pieces.first().is_some_and(|piece| piece.0.is_empty()) {
            return None;
        }
        let vacant = TrieNode { base: 0, parent: VACANT, value: none };
        let mut nodes = vec![TrieNode { parent: VACANT - 1, ..vacant }];
        let (mut open, mut children, mut first_vacant) = (vec![(0, 0, &pieces[..])], Vec::new(), 1);
        while let Some((node, depth, mut below)) = open.pop() {
            if let Some(ending) = below.first().filter(|piece| piece.0.len() == depth) {
                (nodes[node].value, below) = (ending.1, &below[1..]);
            }
            children.clear();
            children.extend(below.chunk_by(|one, next| one.0[depth] == next.0[depth]));
            let byte = |child: &[(&[u8], u32)]| usize::from(child[0].0[depth]);
            let Some(lowest) = children.first().map(|child| byte(child)) else { continue };
            let is_vacant = |at: usize| nodes.get(at).is_none_or(|it| it.parent == VACANT);
            first_vacant = first_vacant.max(nodes.len().saturating_sub(OPEN_PLACES));
            first_vacant += (first_vacant..).take_while(|&at| !is_vacant(at)).count();
            let fits = |at: &usize| children.iter().all(|it| is_vacant(at + byte(it) - lowest));
            let first = (first_vacant..).find(fits).expect("all past the end is vacant");
            nodes[node].base = first.wrapping_sub(lowest) as u32;
            for &child in &children {
                let at = first + byte(child) - lowest;
                nodes.resize(nodes.len().max(at + 1), vacant);
                nodes[at].parent = node as u32;
                open.push((at, depth + 1, child));
            }
        }
        Some(Self(nodes))
    }

    /// The values of the first byte of `text`, of its first two, and so on while a piece starts so.
    #[inline(always)]
    pub fn walk(&self, text: &[u8]) -> impl Iterator<Item = u32> {
        let (mut parent, mut base) = (0, self.0[0].base);
        text.iter().map_while(move |&byte| {
            let at = base.wrapping_add(byte.into());
            let node = self.0.get(at as usize).filter(|node| node.parent == parent)?;
            (parent, base) = (at, node.base);
            Some(node.value)
        })
    }
}
