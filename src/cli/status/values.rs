//! Parts of a daemon's answer. A part that is missing reads as nothing, as releases may differ.

use serde_json::Value;

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_default()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
