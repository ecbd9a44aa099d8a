//! The user's token for the hub, found as `huggingface_hub` finds it.

use std::path::PathBuf;
use std::time::SystemTime;

use super::settings::{env_path, hub_home};
use crate::storage::environment::{env, is_on};

const WITHHOLD: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

/// The file is read each time, as `huggingface_hub` writes a renewed token there.
pub fn token() -> Option<String> {
    let token = env("HF_TOKEN").or_else(|| env("HUGGING_FACE_HUB_TOKEN"));
    let token = token.or_else(|| std::fs::read_to_string(token_file()).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty() && !is_on(WITHHOLD))
}

/// What to do about a repository that the hub does not show to this user.
pub fn log_in() -> String {
    match token() {
        None if is_on(WITHHOLD) => format!("unset {WITHHOLD}, which withholds your token"),
        None => "set HF_TOKEN or run `hf auth login`".into(),
        Some(token) if has_expired(&token) == Some(true) => {
            "run `hf auth login` again, as its token has expired, or set HF_TOKEN to one that lasts"
                .into()
        }
        Some(_) => "check that your token is valid and may read it".into(),
    }
}

fn token_file() -> PathBuf {
    env_path("HF_TOKEN_PATH").unwrap_or_else(|| hub_home().join("token"))
}

/// A login in the browser leaves its token's expiry in a section of an INI file.
fn has_expired(token: &str) -> Option<bool> {
    let text = std::fs::read_to_string(token_file().with_file_name("stored_tokens")).ok()?;
    let section = text.split("\n[").find(|it| it.split_whitespace().any(|word| word == token))?;
    let line = section.lines().find(|line| line.starts_with("expires_at"))?;
    let expiry: u64 = line.split_once('=')?.1.trim().parse().ok()?;
    Some(expiry <= SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs())
}
