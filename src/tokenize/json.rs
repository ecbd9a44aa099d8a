//! The JSON files of a tokenizer.

use serde_json::Value;

use crate::text::{BYTE_ORDER_MARK, is_git_lfs_pointer};

pub fn parse_json(name: &str, bytes: &[u8]) -> Result<Value, String> {
    if is_git_lfs_pointer(bytes) {
        return Err(format!("{name} is a Git LFS pointer: run `git lfs pull` to fetch it"));
    }
    let bytes = bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(bytes);
    match serde_json::from_slice(bytes) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(format!("{name} is not a JSON object")),
        Err(cause) => Err(format!("it is not a valid {name}: {cause}")),
    }
}
