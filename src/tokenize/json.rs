//! The JSON files of a tokenizer.

use serde_json::Value;

use super::error::LoadError;
use crate::text::{BYTE_ORDER_MARK, is_git_lfs_pointer};

pub fn parse_json(name: &str, bytes: &[u8]) -> Result<Value, LoadError> {
    if is_git_lfs_pointer(bytes) {
        return Err(LoadError::new(format!(
            "{name} is a Git LFS pointer: run `git lfs pull` to fetch it"
        )));
    }
    let bytes = bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(bytes);
    match serde_json::from_slice(bytes) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(LoadError::new(format!("{name} is not a JSON object"))),
        Err(cause) => Err(LoadError::new(format!("it is not a valid {name}: {cause}"))),
    }
}
