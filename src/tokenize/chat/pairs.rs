//! The part of the tokenizer that encodes preference pairs. docs/internals/objectives.md specifies
//! it.

use std::ops::Range;

use super::render::Chat;
use crate::job::TrainOn;
use crate::record::RecordError;
use crate::record::error::bad;
use crate::record::example::{Conversation, Example, PreferencePair};
use crate::tokenize::engine::Engine;
use crate::tokenize::tokenizer::{RecordNotes, Tokenizer};

impl Tokenizer {
    /// Appends the chosen side and then the rejected one. Returns the run of each that is the prompt,
    /// which is never empty. So the second run tells where its side starts.
    pub(super) fn encode_pair(
        &self,
        (engine, chat): (&Engine, &Chat),
        pair: &PreferencePair,
        split_special: Option<bool>,
        ids: &mut Vec<u32>,
        notes: &mut RecordNotes,
    ) -> Result<Vec<Range<u32>>, RecordError> {
        let mut ends = [ids.len(); 3];
        for (at, side) in pair.sides.iter().enumerate() {
            match side {
                Example::Conversation(it) => {
                    let render = |it: &_, revisions: &mut _| chat.render_checked(it, revisions);
                    self.encode_rendered(engine, it, render, split_special, ids, notes)?;
                }
                Example::Completion { prompt, completion, .. } => {
                    let parts = [prompt, completion].map(|it| it.as_str().unwrap_or_default());
                    let (with, all) = ((engine, chat), TrainOn::All);
                    self.encode_completion(with, parts, all, split_special, ids, notes)?;
                }
                Example::Pair(_) => unreachable!("a side is no pair"),
            }
            if ids.len() == ends[at] {
                return Err(bad!("a side has no tokens: leave such records out with where"));
            }
            ends[at + 1] = ids.len();
        }
        let [start, cut, end] = ends;
        let notes = &mut RecordNotes::default();
        match &pair.sides[0] {
            Example::Conversation(it) if pair.prompt_messages > 0 => {
                let messages = it.messages[..pair.prompt_messages].to_vec();
                let (prompt, render) =
                    (Conversation { messages, ..it.clone() }, |it: &_, _: &mut _| {
                        Ok((chat.render_prompt(it)?, Vec::new()))
                    });
                self.encode_rendered(engine, &prompt, render, split_special, ids, notes)?;
            }
            Example::Completion { prompt, .. } => {
                let text = prompt.as_str().unwrap_or_default();
                let (body, _) = self.encode_around(text, split_special, ids, notes)?;
                ids.truncate(body.end);
            }
            _ => {}
        }
        let shared =
            |side: &[u32]| side.iter().zip(&ids[end..]).take_while(|(a, b)| a == b).count();
        let prompt = shared(&ids[start..cut]).min(shared(&ids[cut..end])).max(1) as u32;
        ids.truncate(end);
        let cut = (cut - start) as u32;
        Ok(vec![0..prompt, cut..cut + prompt])
    }
}
