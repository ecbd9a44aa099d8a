//! The variables of the environment that configure storage.

/// An environment variable, unless it is empty.
pub fn env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether a variable is set to one of the usual spellings of "yes".
pub fn is_on(name: &str) -> bool {
    env(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}
