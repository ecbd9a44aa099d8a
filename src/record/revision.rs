//! The rules of reading that releases have added.
//!
//! There is one reading of records, which is today's. A saved state or a prepared folder may come from
//! a release that read some records otherwise, so each record notes the added rules that it needed.
//! A rule that is not noted can lose documents on a resume, and one that is noted needlessly repeats
//! some.

use std::ops::BitOrAssign;

/// The releases that differ in how they read records, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    /// Release 0.2 also read like this in stream version 1.
    V0_1,

    V0_2,
}

impl Release {
    pub const NEWEST: Self = Self::V0_2;
    const NAMES: [(Self, &str); 2] = [(Self::V0_1, "0.1"), (Self::V0_2, "0.2")];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    /// `None` for the name of a later release.
    pub fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|it| it.1 == name).map(|it| it.0)
    }
}

/// What a rule does to a record, compared with the releases before it.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    /// The record was bad before.
    Accepts,
    /// The record is now bad or left out.
    Refuses,
    /// The record has other content, which a chat template may refuse in one reading only.
    Rewrites,
    /// The record gives as many documents as before, with other tokens or another loss.
    Adjusts,
}

macro_rules! revisions {
    ($($(#[$doc:meta])+ $rule:ident: $release:ident, $effect:ident;)+) => {
        /// A rule of reading that a release added.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Revision {
            $($(#[$doc])+ $rule),+
        }

        const RULES: &[(Revision, Release, Effect)] =
            &[$((Revision::$rule, Release::$release, Effect::$effect)),+];
    };
}

revisions! {
    /// An example may have other keys or another shape, such as Alpaca's.
    OtherShape: V0_2, Accepts;
    /// A mask may hold booleans.
    BooleanMask: V0_2, Accepts;
    /// An example that is ambiguous, malformed or not all text is bad.
    DoubtfulExample: V0_2, Refuses;
    /// An example is bad if the chat template loses a part of it.
    Omission: V0_2, Refuses;
    /// An example whose label is false is left out.
    BadAnswer: V0_2, Refuses;
    /// More lists beside the ids are read, so they must be sound.
    FaultyList: V0_2, Refuses;
    /// Fields beside an example join it, such as `system`, `history` and `chosen`.
    SideField: V0_2, Rewrites;
    /// Roles, contents, calls and tools get their standard spelling.
    StandardSpelling: V0_2, Rewrites;
    /// Content that is one part of text becomes that text.
    SinglePart: V0_2, Rewrites;
    /// An empty list of tool calls is removed.
    EmptyCalls: V0_2, Rewrites;
    /// `NaN` in an example is null.
    NanIsNull: V0_2, Rewrites;
    /// Messages are fitted to what the chat template expects.
    Fitted: V0_2, Rewrites;
    /// Packed ids are taken apart.
    Unpacked: V0_2, Rewrites;
    /// Parquet's two-level lists, empty pages and columns of JSON are decoded.
    ParquetEncoding: V0_2, Rewrites;
    /// More flags leave an answer out of the loss.
    LossFlag: V0_2, Adjusts;
    /// A mask beside the ids leaves tokens out of the loss.
    LossMask: V0_2, Adjusts;
    /// A text that starts with the tokenizer's BOS gets no second one.
    SingleBos: V0_2, Adjusts;
}

/// The added rules that one record needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Revisions(u32);

impl Revisions {
    pub fn note(&mut self, rule: Revision) {
        self.note_if(true, rule);
    }

    pub fn note_if(&mut self, is_needed: bool, rule: Revision) {
        self.0 |= u32::from(is_needed) << rule as u32;
    }

    /// Takes back rules that turned out to make no difference.
    pub fn forget(&mut self, rules: impl Into<Self>) {
        self.0 &= !rules.into().0;
    }

    pub fn has(self, rule: Revision) -> bool {
        self.0 & Self::from(rule).0 != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether the record was bad for an older `release`.
    pub fn was_bad_in(self, release: Release) -> bool {
        self.effects_since(release).any(|effect| effect == Effect::Accepts)
    }

    /// `None` if an older `release` made the same of the record. Otherwise, whether the record may
    /// have given another number of documents then.
    pub fn may_shift_since(self, release: Release, gives_documents: bool) -> Option<bool> {
        let may_shift =
            self.effects_since(release).map(|effect| effect != Effect::Adjusts).max()?;
        (gives_documents || (may_shift && !self.was_bad_in(release))).then_some(may_shift)
    }

    /// Those of the rules that keep the record from being bad.
    pub fn accepting(self) -> Self {
        let rules = RULES.iter().filter(|(rule, _, it)| *it == Effect::Accepts && self.has(*rule));
        Self(rules.map(|&(rule, ..)| Self::from(rule).0).sum())
    }

    fn effects_since(self, release: Release) -> impl Iterator<Item = Effect> {
        let rules =
            RULES.iter().filter(move |(rule, since, _)| *since > release && self.has(*rule));
        rules.map(|&(.., effect)| effect)
    }
}

impl From<Revision> for Revisions {
    fn from(rule: Revision) -> Self {
        Self(1 << rule as u32)
    }
}

impl BitOrAssign for Revisions {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
