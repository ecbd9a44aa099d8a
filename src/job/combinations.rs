//! Settings that are each valid, and cannot go together.

use super::{DataEntry, Job, Overflow, Packing, TemplateSetting, TrainOn};
use crate::error::{Result, fail};
use crate::frozen::SHUFFLE_FILES;

impl Job {
    fn check_pairs(&self) -> Result<()> {
        let any = |has: fn(&DataEntry) -> bool| self.data.iter().any(has);
        if !self.has_pairs() {
            if any(|it| matches!(it.template, Some(TemplateSetting::Pair { .. }))) {
                fail!(
                    Settings,
                    "a template with \"chosen\" and \"rejected\" needs objective \"pairs\""
                );
            }
            return Ok(());
        }
        let refusals = [
            (
                matches!(self.packing, Packing::Concat | Packing::Crop),
                "keeps each pair in one row: let packing be \"best-fit\" or \"pad\"",
            ),
            (
                self.overlap > 0
                    || (0..self.data.len()).any(|it| self.overflow_of(it) == Overflow::Split),
                "never splits a pair: leave overlap out, and let overflow be \"drop\" or \"truncate\"",
            ),
            (self.has_fim(), "keeps each side as it is: leave fim_rate out"),
            (
                self.train_on != TrainOn::Assistant || any(|it| it.train_on.is_some()),
                "trains on all that follows the prompt: leave train_on out",
            ),
            (
                self.is_weighted(),
                "has one loss for a pair, and none for a token: leave loss_weight and loss_per out. \
                 carry brings a pair's weight to a loop of your own",
            ),
            (
                any(|it| it.text_key.is_some() || it.example_keys.completion_key.is_some()),
                "reads \"chosen\" and \"rejected\": leave text_key and completion_key out. template \
                 names other fields",
            ),
            (
                any(|it| !matches!(it.template, None | Some(TemplateSetting::Pair { .. }))),
                "needs a template of the form {\"prompt\", \"chosen\", \"rejected\"}",
            ),
            (
                self.tokenizer.is_none(),
                "reads text, and prepared data has no pairs: set tokenizer, and give the raw files",
            ),
            (self.version().is_first(), "is newer than stream_version 1: leave that out"),
        ];
        match refusals.iter().find(|it| it.0) {
            Some((_, cause)) => fail!(Settings, "objective \"pairs\" {cause}"),
            None => Ok(()),
        }
    }

    pub(super) fn check_combinations(&self) -> Result<()> {
        self.check_pairs()?;
        let all = || self.data.iter().filter_map(|it| it.overflow).chain([self.overflow]);
        let splits = |it| matches!(it, Overflow::Auto | Overflow::Split);
        if self.packing == Packing::Crop && !all().all(splits) {
            fail!(Settings, "packing \"crop\" cuts long documents itself: leave overflow out");
        }
        if self.overlap > 0 && (self.packing == Packing::Crop || !all().any(splits)) {
            fail!(
                Settings,
                "overlap applies to split documents: it needs overflow \"split\" \
                 and a packing other than \"crop\""
            );
        }
        if (self.fim_spm_rate.is_some() || self.fim_tokens.is_some())
            && self.data.iter().all(|entry| entry.fim_rate.is_none())
        {
            fail!(Settings, "fim_spm_rate and fim_tokens need fim_rate: give one, such as 0.5");
        }
        let rivals = [
            ("fim_rate", self.has_fim()),
            ("bos", !self.bos.is_auto()),
            ("eos", !self.eos.is_auto()),
        ];
        if let Some((name, _)) = rivals.iter().find(|it| it.1 && self.masking().is_some()) {
            fail!(
                Settings,
                "objective \"masked\" puts each text, as it is, in the tokenizer's own frame: leave \
                 {name} out"
            );
        }
        if let Some(setting) = self.transforming_setting()
            && (matches!(self.packing, Packing::Concat | Packing::Crop) || self.overlap > 0)
        {
            fail!(
                Settings,
                "{setting} cuts long documents into pieces that must each stay whole: leave \
                 overlap out, and let packing be \"best-fit\" or \"pad\""
            );
        }
        if self.shuffle_files != SHUFFLE_FILES && !self.version().slices_shards() {
            fail!(Settings, "stream_version 1 has no shuffle_files: leave one of them out");
        }
        if self.is_mixture() && !self.repeat && self.epoch_tokens.is_none() && !self.limits_end_it()
        {
            fail!(
                Settings,
                "sources with a weight each cycle on their own, so the mixture has no end: \
                 set repeat to true, or give epoch_tokens, or max_passes for every source"
            );
        }
        Ok(())
    }
}
