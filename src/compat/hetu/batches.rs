//! Hetu's global batches of so many tokens, and the lengths of padded rows.

use serde::Deserialize;
use serde_json::json;

use crate::compat::reply::CompatReply;

/// The length of each row up to its trailing pads. The rows lie end to end in `tokens`.
pub fn unpadded_lengths(mut tokens: &[i64], widths: &[u32], pad: i64) -> Vec<i64> {
    let unpadded = |&width: &u32| {
        let row = tokens.split_off(..width as usize).expect("the widths add up to the tokens");
        row.iter().rposition(|&id| id != pad).map_or(0, |last| last as i64 + 1)
    };
    widths.iter().map(unpadded).collect()
}

#[derive(Deserialize)]
pub struct TokenBudget {
    budget: u64,
    /// Whether to keep each batch's last row whole, and the rows after the last full batch.
    lossless: bool,
}

impl TokenBudget {
    /// Replies with each batch's end row, the tokens that its last row keeps, and the counts of
    /// what is lost.
    pub fn batches(&self, lengths: &[u32]) -> CompatReply {
        let (mut ends, mut last_lengths) = (Vec::new(), Vec::new());
        let (mut rows, mut tokens, mut cut_rows, mut cut_tokens) = (0, 0, 0, 0);
        for (index, &len) in lengths.iter().enumerate() {
            rows += 1;
            tokens += u64::from(len);
            if tokens >= self.budget || (self.lossless && index + 1 == lengths.len()) {
                let surplus = if self.lossless { 0 } else { tokens - self.budget };
                ends.push(index as i64 + 1);
                last_lengths.push(i64::from(len) - surplus as i64);
                cut_rows += u64::from(surplus > 0);
                cut_tokens += surplus;
                (rows, tokens) = (0, 0);
            }
        }
        let losses = json!({
            "cut_rows": cut_rows, "cut_tokens": cut_tokens, "tail_rows": rows, "tail_tokens": tokens,
        });
        CompatReply::of(losses).with(ends).with(last_lengths)
    }
}
