//! The tokens that masking needs to know.

use super::class::Class;
use super::config::{Config, ROLES, content};
use super::engine::Engine;
use crate::error::{Result, fail};
use crate::text::digest;

/// A `tokenizer.json` that comes alone names no roles.
const USUAL_MASKS: [&str; 2] = ["[MASK]", "<mask>"];

pub struct MaskTokens {
    pub mask: u32,
    /// The ids that are never chosen, in order.
    pub special: Vec<u32>,
}

impl MaskTokens {
    pub(super) fn of(name: &str, engine: &Engine, config: &Config, class: &Class) -> Result<Self> {
        let config = config.or_tokens(class.tokens);
        let is_usual = |token: &&&str| !config.has_role("mask") && engine.is_added(token);
        let usual = || engine.token_id(USUAL_MASKS.iter().find(is_usual)?);
        let Some(mask) = config.id_of("mask", engine).or_else(usual) else {
            fail!(
                Settings,
                "objective \"masked\" needs a mask token, and the tokenizer {name:?} has none: use \
                 that of a masked model, or add a mask_token to it with add_special_tokens"
            );
        };
        let added = engine.added_tokens().filter(|it| it.is_special).map(|it| it.id);
        let listed = config.special_tokens().into_iter().filter_map(content);
        let named = ROLES.iter().filter_map(|role| config.id_of(role, engine));
        let mut special = Vec::from_iter(listed.filter_map(|token| engine.token_id(token)));
        special.extend(added.chain(named).chain([mask]));
        special.sort_unstable();
        special.dedup();
        Ok(Self { mask, special })
    }

    /// Adds these to a digest of the tokenizer's `files`, which leaves out what its config files name.
    pub(super) fn add_to(&self, files: String) -> String {
        digest([files, serde_json::json!((self.mask, &self.special)).to_string()])
    }
}
