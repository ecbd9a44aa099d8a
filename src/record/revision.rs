//! The rules of reading that releases have added.
//!
//! There is one reading of records, which is today's. A saved state or a prepared folder may come from
//! a release that read some records otherwise, so each record notes the added rules that it needed.
//! A rule that is not noted can lose documents on a resume, and one that is noted needlessly repeats
//! some.

use std::ops::BitOrAssign;

use serde::{Deserialize, Serialize};

/// The releases that differ in how they read records, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    /// Release 0.2 also read like this in stream version 1.
    V0_1,

    V0_2,
    V0_3,
}

impl Release {
    pub const NEWEST: Self = Self::V0_3;
    const NAMES: [(Self, &str); 3] =
        [(Self::V0_1, "0.1"), (Self::V0_2, "0.2"), (Self::V0_3, "0.3")];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    /// `None` for the name of a later release.
    pub fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|it| it.1 == name).map(|it| it.0)
    }
}

/// What a record that needs a rule gave in the releases before that rule.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Before {
    /// The record gave as many documents as today, with other tokens or another loss.
    AsMany,
    One,
    /// The record gave one document, unless a chat template refused it.
    OneOrBad,
    Unknown,
    /// The record was bad or empty, whatever other rules it needs.
    Nothing,
}

macro_rules! revisions {
    ($($(#[$doc:meta])+ $rule:ident: $release:ident, $before:ident;)+) => {
        /// A rule of reading that a release added.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Revision {
            $($(#[$doc])+ $rule),+
        }

        const RULES: &[(Revision, Release, Before)] =
            &[$((Revision::$rule, Release::$release, Before::$before)),+];
    };
}

revisions! {
    /// An example may have other keys or another shape, such as Alpaca's.
    OtherShape: V0_2, Nothing;
    /// A mask may hold booleans.
    BooleanMask: V0_2, Nothing;
    /// An example that is ambiguous, malformed or not all text is bad.
    DoubtfulExample: V0_2, OneOrBad;
    /// An example is bad if the chat template loses a part of it.
    Omission: V0_2, OneOrBad;
    /// An example whose label is false is left out.
    BadAnswer: V0_2, OneOrBad;
    /// More lists beside the ids are read, so they must be sound.
    FaultyList: V0_2, OneOrBad;
    /// Fields beside an example join it, such as `system`, `history` and `chosen`.
    SideField: V0_2, One;
    /// Roles, contents, calls and tools get their standard spelling.
    StandardSpelling: V0_2, OneOrBad;
    /// Content that is one part of text becomes that text.
    SinglePart: V0_2, OneOrBad;
    /// An empty list of tool calls is removed.
    EmptyCalls: V0_2, OneOrBad;
    /// ShareGPT's messages keep their other members.
    OtherMembers: V0_2, OneOrBad;
    /// Bare schemas and `functions` become tools.
    Tools: V0_2, OneOrBad;
    /// `enable_thinking` goes to the chat template.
    ThinkingSwitch: V0_2, One;
    /// `NaN` in an example is null.
    NanIsNull: V0_2, OneOrBad;
    /// Messages are fitted to what the chat template expects.
    Fitted: V0_2, OneOrBad;
    /// Packed ids are taken apart.
    Unpacked: V0_2, One;
    /// Parquet's two-level lists and empty pages are decoded.
    ParquetEncoding: V0_2, Unknown;
    /// A text in a Parquet column of JSON is decoded.
    JsonColumn: V0_2, One;
    /// `holdout` judges an example by its rewritten content.
    OtherHash: V0_2, Unknown;
    /// Some rare tokenizers give the ids of Python's `tokenizers` to more texts.
    ExactIds: V0_3, AsMany;
    /// A control token that a text or a message only quotes is plain text.
    QuotedToken: V0_3, AsMany;
    /// More flags leave an answer out of the loss.
    LossFlag: V0_2, AsMany;
    /// A mask beside the ids leaves tokens out of the loss.
    LossMask: V0_2, AsMany;
    /// A text that starts with the tokenizer's BOS gets no second one.
    SingleBos: V0_2, AsMany;
    /// A recipe takes a string for the number or the boolean that it spells, by every route.
    TextAsNumber: V0_3, Unknown;
    /// A float keeps its last digit.
    ExactFloat: V0_3, AsMany;
    /// A row of CSV may lack its last cells.
    ShortRow: V0_3, Nothing;
    /// A row of CSV that repeats the header is passed over.
    SecondHeader: V0_3, Unknown;
    /// A row of CSV is bad if its cells may have shifted, or if it looks like totals or another header.
    DoubtfulRow: V0_3, Unknown;
    /// Parquet's timestamps and 16-bit floats are written as Arrow's are.
    ParquetValue: V0_3, Unknown;
    /// More forms of examples are read, such as Gemini's, and fields that were passed over.
    NewForm: V0_3, Unknown;
    /// An example whose label is false may be trained on. Only release 0.2 left it out.
    FalseLabel: V0_3, Nothing;
    /// An example that would lose something, or that can be read in two ways, is bad.
    Account: V0_3, OneOrBad;
    /// Roles and OLMo's calls and tools are given to a chat template in the words that it knows.
    Reworded: V0_3, OneOrBad;
    /// A stop token just after a template's generation tags gets the loss.
    StopToken: V0_3, AsMany;
}

/// The added rules that one record needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revisions(u64);

impl Revisions {
    pub fn note(&mut self, rule: Revision) {
        self.note_if(true, rule);
    }

    pub fn note_if(&mut self, is_needed: bool, rule: Revision) {
        self.0 |= u64::from(is_needed) << rule as u32;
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

    /// Whether an older `release` got no document from the record.
    pub fn gave_nothing_in(self, release: Release) -> bool {
        self.before(release) == Some(Before::Nothing)
    }

    /// Whether an older `release` made something else of a record that gives `documents` today.
    pub fn changes(self, release: Release, documents: u32) -> bool {
        self.before(release)
            .is_some_and(|it| documents > 0 || !matches!(it, Before::AsMany | Before::Nothing))
    }

    /// The number of documents that an older `release` got from a record that gives `documents`
    /// today, if that is sure. `was_sound` is whether that release is known to have accepted it.
    pub fn documents_in(self, release: Release, documents: u32, was_sound: bool) -> Option<u32> {
        match self.before(release) {
            None | Some(Before::AsMany) => Some(documents),
            Some(Before::One) => (was_sound || documents > 0).then_some(1),
            Some(Before::OneOrBad) => was_sound.then_some(1),
            Some(Before::Unknown) => None,
            Some(Before::Nothing) => Some(0),
        }
    }

    /// Those of the rules without which the record gave no document.
    pub fn accepting(self) -> Self {
        let rules = RULES.iter().filter(|(rule, _, it)| *it == Before::Nothing && self.has(*rule));
        Self(rules.map(|&(rule, ..)| Self::from(rule).0).sum())
    }

    /// Those of the rules that came after a `release`.
    pub fn after(self, release: Release) -> Self {
        let rules = RULES.iter().filter(|(rule, since, _)| *since > release && self.has(*rule));
        Self(rules.map(|&(rule, ..)| Self::from(rule).0).sum())
    }

    fn before(mut self, release: Release) -> Option<Before> {
        if release != Release::V0_2 {
            self.forget(Revision::FalseLabel);
        }
        let rules = RULES.iter().filter(|(rule, since, _)| *since > release && self.has(*rule));
        rules.map(|&(.., before)| before).max()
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
