//! The search for one piece of an example, and the message if it is missing.

use super::search::Regions;
use crate::job::IgnoredFields;
use crate::record::error::{RecordError, allow_loss};
use crate::text::excerpt;

/// Where the pieces of one message are looked for.
#[derive(Clone, Copy)]
pub struct Sought<'a> {
    pub regions: Regions<'a>,
    /// Whether the pieces should get the loss.
    pub is_wanted: bool,
    pub ignored: &'a IgnoredFields,
}

pub type PieceSearch<'a> = &'a dyn Fn(Regions) -> Option<usize>;

impl Sought<'_> {
    /// Where a piece ends. If it is not there, it must be one that the job may lose by this `name`.
    pub fn find(
        self,
        name: &str,
        what: &dyn Fn() -> String,
        search: PieceSearch,
    ) -> Result<Option<usize>, RecordError> {
        let end = search(self.regions);
        if end.is_none() && !self.ignored.has(name) {
            let (how, cure) = match self.regions.anywhere(search).is_some() {
                true if self.is_wanted => ("gives no loss to", "trains on it"),
                true => ("puts the loss on", "does not"),
                false => ("drops or garbles", "writes it"),
            };
            let what = what();
            let cause = format_args!(
                "the chat template {how} {what}: set chat_template to one that {cure}"
            );
            allow_loss(self.ignored, &excerpt(name), cause)?;
        }
        Ok(end)
    }
}
