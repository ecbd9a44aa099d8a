//! The sources of a state of stream version 1, which has one digest for all their files and weights.
//!
//! So the old job is guessed, and a guess is right if it gives that digest. People write weights as
//! small whole numbers or short decimals, and the tokens that each source has given are near them.

use super::roster::Member;
use crate::error::{Result, fail};
use crate::job::Weight;
use crate::order::integer_weights;
use crate::state::{DataPart, Saved};
use crate::stream::{Stream, saved_data};
use crate::text::digest;

/// The guesses may hash this many sources in all, which takes about a second.
const SOURCES_HASHED: usize = 2_000_000;
const MOST_ORDERS: usize = 120;
/// Weights that add up to at most this, as whole numbers, are found from the tokens given.
const LARGEST_SUM: u64 = 10_000;

/// The state's sources, which must all be among those of `stream`.
pub fn guess(saved: &Saved, stream: &Stream) -> Result<Vec<Member>> {
    let (cursors, files) = (&saved.position.window.sources, Vec::from_iter(stream.file_digests()));
    let (count, wanted) = (cursors.len(), DataPart::parse(&saved.fingerprint.data).digest);
    let mut orders = Vec::new();
    if (1..=files.len()).contains(&count) {
        list_orders(&mut Vec::new(), count, files.len(), &mut orders);
    }
    let phases: Vec<_> = stream.corpus.job.phase_weights().map(|(_, weights)| weights).collect();
    let of_this_job = phases.iter().flat_map(|weights| {
        orders
            .iter()
            .map(|order: &Vec<usize>| (order, order.iter().map(|&at| weights[at]).collect()))
    });
    let tokens: Vec<_> = cursors.iter().map(|cursor| cursor.tokens).collect();
    let others =
        likely_weights(&tokens).flat_map(|it| orders.iter().map(move |order| (order, it.clone())));
    let is_right = |(order, weights): &(&Vec<usize>, Vec<f64>)| {
        let sources = order.iter().zip(integer_weights(weights));
        digest(sources.map(|(&at, weight)| saved_data::weighted(&files[at], weight))) == wanted
    };
    let mut guesses = of_this_job.chain(others).take(SOURCES_HASHED / count.max(1));
    let Some((order, weights)) = (!orders.is_empty()).then(|| guesses.find(is_right)).flatten()
    else {
        fail!(
            State,
            "a state of stream version 1 does not name its sources or weights, and no guess from this \
             job's sources gives its {count}. Load it with replan=True under the job that saved it, \
             save it again, and replan from that state, which names them"
        );
    };
    // One source has the same digest with a weight and without. Only with one does it make passes.
    let is_mixture = count > 1
        || (stream.corpus.job.is_mixture() && files.len() == 1)
        || (cursors[0].pass > 0
            && saved.fingerprint.settings.get("epoch_tokens").is_some_and(|it| it.is_null()));
    let present = stream.members();
    let member = |(&at, weight): (&usize, f64)| Member {
        weight: is_mixture.then_some(Weight::Constant(weight)),
        ..present[at].clone()
    };
    Ok(order.iter().zip(weights).map(member).collect())
}

/// The ways to take `count` of `sources` in some order, the job's own order first.
fn list_orders(begun: &mut Vec<usize>, count: usize, sources: usize, orders: &mut Vec<Vec<usize>>) {
    if count > MOST_ORDERS {
        return orders.push((0..count).collect());
    }
    if begun.len() == count {
        return orders.push(begun.clone());
    }
    for source in 0..sources {
        if !begun.contains(&source) && (orders.len() < MOST_ORDERS || count == 1) {
            begun.push(source);
            list_orders(begun, count, sources, orders);
            begun.pop();
        }
    }
}

/// The weights to try: those near the tokens' shares, then percentages and thousandths, then all
/// small whole numbers.
fn likely_weights(tokens: &[u64]) -> impl Iterator<Item = Vec<f64>> {
    let (all, count) = (tokens.iter().sum::<u64>(), tokens.len() as u32);
    let near = (1..=LARGEST_SUM).filter(move |_| all > 0).map(move |sum| {
        let part = |&given: &u64| (given as f64 / all as f64 * sum as f64).round() as u64;
        tokens.iter().map(|given| part(given).max(1)).collect()
    });
    let sums = [100u64, 1000].into_iter();
    let decimal =
        sums.filter(move |sum| sum.saturating_pow(count - 1) <= LARGEST_SUM).flat_map(move |sum| {
            lists_up_to(sum, count - 1).filter_map(move |mut weights| {
                weights.push(sum.checked_sub(weights.iter().sum()).filter(|&rest| rest > 0)?);
                Some(weights)
            })
        });
    let small = (1..=if count > 1 { LARGEST_SUM } else { 1 }).flat_map(move |largest| {
        lists_up_to(largest, count).filter(move |it| it.contains(&largest))
    });
    near.chain(decimal).chain(small).map(|it| it.into_iter().map(|weight| weight as f64).collect())
}

/// Every list of `count` numbers from 1 to `largest`.
fn lists_up_to(largest: u64, count: u32) -> impl Iterator<Item = Vec<u64>> {
    let digit =
        move |rest: &mut u64, _| Some(std::mem::replace(rest, *rest / largest) % largest + 1);
    (0..largest.saturating_pow(count)).map(move |number| (0..count).scan(number, digit).collect())
}
