//! The part of the tokenizer that encodes preference pairs. docs/internals/objectives.md specifies
//! it.

use std::ops::Range;

use super::render::Chat;
use crate::job::TrainOn;
use crate::record::RecordError;
use crate::record::error::bad;
use crate::record::example::{Conversation, Example, PreferencePair};
use crate::tokenize::engine::{Engine, IdLists};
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
        let (start, prompt_notes) = (ids.len(), &mut RecordNotes::default());
        let mut ends = [start; 2];
        match &pair.sides {
            [Example::Conversation(chosen), Example::Conversation(rejected)] => {
                for (side, end) in [chosen, rejected].into_iter().zip(&mut ends) {
                    let render = |it: &_, revisions: &mut _| chat.render_checked(it, revisions);
                    self.encode_rendered(engine, side, render, split_special, ids, notes)?;
                    *end = ids.len();
                }
                if pair.prompt_messages > 0 {
                    let messages = chosen.messages[..pair.prompt_messages].to_vec();
                    let prompt = &Conversation { messages, ..chosen.clone() };
                    let render = |it: &_, _: &mut _| Ok((chat.render_prompt(it)?, Vec::new()));
                    self.encode_rendered(engine, prompt, render, split_special, ids, prompt_notes)?;
                }
            }
            [
                Example::Completion { prompt, completion: chosen, .. },
                Example::Completion { completion: rejected, .. },
            ] => {
                let [prompt, chosen, rejected] =
                    [prompt, chosen, rejected].map(|it| it.as_str().unwrap_or_default());
                let sides = [chosen, rejected].map(|answer| [prompt, answer].concat());
                let (texts, lists) = ([&*sides[0], &*sides[1], prompt], &mut IdLists::default());
                let mut texts = self.encode_together(texts.into_iter(), split_special, lists);
                for (end, side) in ends.iter_mut().zip(&mut texts) {
                    let (with, side) = ((engine, chat), (side, prompt.len()));
                    self.encode_completion(with, side, TrainOn::All, split_special, ids, notes)?;
                    *end = ids.len();
                }
                let prompt = texts.next().expect("it is the third");
                let (body, _) = self.encode_around(prompt, split_special, ids, prompt_notes)?;
                ids.truncate(body.end);
            }
            _ => unreachable!("both sides are read in one form"),
        }
        let [cut, end] = ends;
        if cut == start || end == cut {
            return Err(bad!("a side has no tokens: leave such records out with where"));
        }
        let shared =
            |side: &[u32]| side.iter().zip(&ids[end..]).take_while(|(a, b)| a == b).count();
        let prompt = shared(&ids[start..cut]).min(shared(&ids[cut..end])).max(1) as u32;
        ids.truncate(end);
        let cut = (cut - start) as u32;
        Ok(vec![0..prompt, cut..cut + prompt])
    }
}
