//! OLMo's form, in which a message has its calls as Python under `function_calls`, and the tools as
//! JSON under `functions`.
//!
//! OLMo's own templates print both as they are written. So they are read only for another template.

use minijinja::Value;

use super::notes::Notes;
use super::turn::ToolCall;
use super::{literal, tools};
use crate::record::example::{field, pairs};

pub const CALLS_KEY: &str = "function_calls";
/// DeepSeek's messages have their tools under the second.
pub const TOOLS_KEYS: [&str; 2] = ["functions", "tools"];

/// The message with `tool_calls` in the place of its written calls, if it has such and they can be read.
pub fn with_standard_calls(message: &Value) -> Option<Value> {
    let written = field(message, CALLS_KEY).filter(|_| field(message, "tool_calls").is_none())?;
    let calls = literal::parse_calls(written.as_str()?).filter(|calls| !calls.is_empty())?;
    let calls = calls.into_iter().map(|(name, arguments)| {
        let arguments = Value::from_pairs(arguments);
        ToolCall { id: None, name: name.into(), arguments, given: None }.value()
    });
    let calls = ("tool_calls".into(), calls.collect());
    Some(Value::from_pairs(without(message, CALLS_KEY).chain([calls])))
}

/// The message without the tools that it has under `key`, and those tools.
pub fn take_tools(message: &Value, key: &str) -> Option<(Value, Value)> {
    let tools = tools::read(&field(message, key)?, &mut Notes::default()).filter(Value::is_true)?;
    Some((Value::from_pairs(without(message, key)), tools))
}

fn without(message: &Value, key: &str) -> impl Iterator<Item = (Value, Value)> {
    pairs(message).filter(move |(other, _)| other.as_str() != Some(key))
}
