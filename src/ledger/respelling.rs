//! The ways in which a record may differ from the standard spelling, and how often each was met.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

macro_rules! respellings {
    ($($kind:ident: $name:literal, $meaning:literal;)+) => {
        /// docs/internals/records.md defines each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Respelling {
            $($kind),+
        }

        const KINDS: &[(Respelling, &str, &str)] = &[$((Respelling::$kind, $name, $meaning)),+];
    };
}

respellings! {
    ShareGpt: "sharegpt", "messages with \"from\" and \"value\"";
    Alpaca: "alpaca", "\"instruction\", any \"input\", and \"output\"";
    Query: "query", "\"query\" and \"response\"";
    Input: "input", "\"input\" and \"output\"";
    Responses: "responses", "items of OpenAI's Responses";
    ToolResult: "tool-result", "a tool's result among a message's parts";
    Gemini: "gemini", "Gemini's \"parts\"";
    Bedrock: "bedrock", "Bedrock's blocks";
    Harmony: "harmony", "Harmony's channels";
    Printed: "printed", "messages as a string of JSON or of Python";
    LetterCase: "letter-case", "a known key in another letter case";
    Answer: "answer", "an answer beside the messages";
    Reasoning: "reasoning", "reasoning under another key, or in parts";
    Exchanges: "exchanges", "pairs of a question and its answer";
    BareList: "bare-list", "a list of messages with no object around it";
    ObjectOfLists: "object-of-lists", "messages as a list of roles and a list of contents";
    Chosen: "chosen", "\"chosen\" taken as the answer";
    System: "system", "\"system\" made the first message";
    Role: "role", "roles renamed";
    Parts: "parts", "content joined from parts";
    Number: "number", "a number as content";
    Call: "call", "tool calls in another shape";
    Arguments: "arguments", "a call's arguments parsed from a string";
    Tools: "tools", "bare tool schemas wrapped";
    LossFlag: "loss-flag", "an answer's own flag leaves it out of the loss";
    LossMask: "loss-mask", "a mask beside the ids leaves tokens out of the loss";
    Packed: "packed", "packed ids taken apart into their documents";
    Bos: "bos", "the text starts with BOS, and gets no second";
    UnknownRole: "unknown-role", "a role of no known name, which is not trained on";
}

/// The kinds of respelling that one record needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Respellings(u32);

impl Respellings {
    pub fn note(&mut self, kind: Respelling) {
        self.0 |= 1 << kind as u32;
    }

    pub fn note_if(&mut self, is_met: bool, kind: Respelling) {
        self.0 |= u32::from(is_met) << kind as u32;
    }

    pub fn has(self, kind: Respelling) -> bool {
        self.0 & (1 << kind as u32) != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

/// For each kind of respelling, the number of records that needed it.
#[derive(Clone, Copy, Default)]
pub struct RespellingCounts([u64; KINDS.len()]);

/// One kind, as a report shows it.
#[derive(Serialize)]
pub struct Respelled {
    pub name: &'static str,
    pub meaning: &'static str,
    pub records: u64,
}

impl RespellingCounts {
    pub fn count(&mut self, found: Respellings) {
        for &(kind, ..) in KINDS.iter().filter(|_| !found.is_empty()) {
            self.0[kind as usize] += u64::from(found.has(kind));
        }
    }

    /// The kinds that were met.
    pub fn met(self) -> impl Iterator<Item = Respelled> {
        let kinds = KINDS.iter().zip(self.0).filter(|&(_, records)| records > 0);
        kinds.map(|(&(_, name, meaning), records)| Respelled { name, meaning, records })
    }
}

impl AddAssign for RespellingCounts {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, more)| *sum += more);
    }
}
