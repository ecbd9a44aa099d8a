//! What travels with a document beside its ids.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DocumentValues {
    /// One for each name in `carry`.
    pub carried: Vec<f64>,
    /// What an expression of `loss_weight` gives it.
    pub weight: Option<f64>,
    /// The first token and the weight of each answer, unless all weigh 1.
    pub turn_weights: Vec<(u32, f32)>,
    /// Whether it is a pair with a margin that `ignore_fields` does not name.
    pub has_margin: bool,
}

/// Most jobs' documents have none, and must not pay for them.
pub type MaybeValues = Option<Box<DocumentValues>>;

impl DocumentValues {
    pub const NONE: &Self =
        &Self { carried: Vec::new(), weight: None, turn_weights: Vec::new(), has_margin: false };
}
