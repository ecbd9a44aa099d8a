//! All that decides a stream's rows.

use std::sync::Arc;

use super::replan::Replan;
use crate::blocks::Corpus;
use crate::order::Phases;

pub struct Plan {
    pub corpus: Arc<Corpus>,
    pub phases: Phases,
    /// The run's last replan, or what stands in for one.
    pub replan: Replan,
}
