use std::cmp::Reverse;

use proptest::prelude::*;

use super::*;

/// A row length, an overlap below it, and documents from one token to several rows.
fn cases() -> impl Strategy<Value = (u32, u32, Vec<u32>)> {
    (1..40u32).prop_flat_map(|seq_len| {
        (Just(seq_len), 0..seq_len, prop::collection::vec(1..4 * seq_len + 2, 0..60))
    })
}

fn pieces(lengths: &[u32], seq_len: u32, overlap: u32) -> Vec<Segment> {
    let whole = (0..).zip(lengths).map(|(document, &len)| Segment::new(document, 0, len));
    whole.flat_map(|segment| segment.split(seq_len, overlap)).collect()
}

fn row_lengths(rows: &Rows) -> Vec<u32> {
    (0..rows.len()).map(|row| rows.row(row).iter().map(|segment| segment.len).sum()).collect()
}

/// The (document, offset) of every token that is not a repeat, row by row.
fn fresh_tokens(rows: &Rows) -> Vec<(u32, u32)> {
    let segments = (0..rows.len()).flat_map(|row| rows.row(row));
    segments
        .flat_map(|s| (s.start + s.repeated..s.start + s.len).map(|at| (s.document, at)))
        .collect()
}

fn all_tokens(lengths: &[u32]) -> Vec<(u32, u32)> {
    (0..).zip(lengths).flat_map(|(document, &len)| (0..len).map(move |at| (document, at))).collect()
}

/// The textbook algorithm, in quadratic time. Each row is the indices of its pieces.
fn naive_best_fit(pieces: &[Segment], seq_len: u32) -> Vec<Vec<usize>> {
    let mut longest_first: Vec<_> = (0..pieces.len()).collect();
    longest_first.sort_by_key(|&at| Reverse(pieces[at].len));
    let mut rows: Vec<Vec<usize>> = Vec::new();
    for at in longest_first {
        let room = |row: &[usize]| seq_len - row.iter().map(|&it| pieces[it].len).sum::<u32>();
        match rows.iter_mut().filter(|row| room(row) >= pieces[at].len).min_by_key(|row| room(row))
        {
            Some(row) => row.push(at),
            None => rows.push(vec![at]),
        }
    }
    rows.iter_mut().for_each(|row| row.sort());
    rows.sort();
    rows
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn best_fit_holds_every_token_once_and_cuts_only_long_documents(
        (seq_len, overlap, lengths) in cases()
    ) {
        let pieces = pieces(&lengths, seq_len, overlap);
        let rows = best_fit(&pieces, seq_len);
        let mut tokens = fresh_tokens(&rows);
        tokens.sort();
        prop_assert_eq!(tokens, all_tokens(&lengths));
        for segment in rows.segments() {
            let len = lengths[segment.document as usize];
            prop_assert!(segment.len == len || len > seq_len);
            prop_assert!(segment.repeated < segment.len);
        }
        let index = |segment| pieces.iter().position(|piece| piece == segment).unwrap();
        let indices = (0..rows.len()).map(|row| Vec::from_iter(rows.row(row).iter().map(index)));
        prop_assert_eq!(Vec::from_iter(indices), naive_best_fit(&pieces, seq_len));
    }

    #[test]
    fn best_fit_is_the_textbooks_for_lengths_of_any_size(
        lengths in prop::collection::vec((1..5u32, 0..30u32, 0..3u32), 0..60),
    ) {
        let lengths = Vec::from_iter(lengths.iter().map(|(top, shift, more)| (top << shift) + more));
        let (pieces, seq_len) = (pieces(&lengths, u32::MAX, 0), 3 << 30);
        let rows = best_fit(&pieces, seq_len);
        let indices = |row| Vec::from_iter(rows.row(row).iter().map(|it| it.document as usize));
        prop_assert_eq!(Vec::from_iter((0..rows.len()).map(indices)), naive_best_fit(&pieces, seq_len));
    }

    #[test]
    fn concat_keeps_order_and_fills_all_rows_but_the_last((seq_len, overlap, lengths) in cases()) {
        let mut concat = Concat::new(seq_len, overlap);
        (0..).zip(&lengths).for_each(|(document, &len)| concat.push(document, 0, len));
        let rows = concat.finish();
        prop_assert_eq!(fresh_tokens(&rows), all_tokens(&lengths));
        prop_assert!(row_lengths(&rows).iter().rev().skip(1).all(|&used| used == seq_len));
        prop_assert!(rows.segments().iter().all(|segment| segment.repeated < segment.len));
    }

    #[test]
    fn a_deal_gives_every_row_to_one_rank(
        world_size in 1..6usize,
        micro_steps in 1..4usize,
        micro_batch_size in 1..5usize,
        mut costs in prop::collection::vec(1..1000u64, 0..60),
    ) {
        let deal = Deal { world_size, micro_steps, micro_batch_size };
        let rows = world_size * micro_steps * micro_batch_size;
        costs.truncate(rows);
        for balance in [false, true] {
            let mut dealt = Vec::new();
            for rank in 0..world_size {
                let mine = if balance { deal.balanced(rank, &costs) } else { deal.in_order(rank) };
                prop_assert_eq!(mine.len(), rows / world_size);
                prop_assert!(mine.chunks(micro_batch_size).all(|batch| batch.is_sorted()));
                dealt.extend(mine);
            }
            dealt.sort();
            prop_assert!(dealt.into_iter().eq(0..rows));
        }
    }
}

#[test]
fn balancing_pairs_costly_rows_with_cheap_ones() {
    let deal = Deal { world_size: 2, micro_steps: 2, micro_batch_size: 2 };
    let costs = [9, 9, 9, 9, 1, 1, 1, 1];
    assert_eq!(deal.balanced(0, &costs), [0, 4, 2, 6]);
    assert_eq!(deal.balanced(1, &costs), [1, 5, 3, 7]);
}
