//! The URLs that `data` takes, as text. Nothing here touches the network.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::error::{Result, fail};
use crate::text::user_bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    S3,
    Google,
    Azure,
    Web,
    Hub,
}

const SCHEMES: [(&str, Scheme); 6] = [
    ("s3://", Scheme::S3),
    ("gs://", Scheme::Google),
    ("az://", Scheme::Azure),
    ("http://", Scheme::Web),
    ("https://", Scheme::Web),
    ("hf://", Scheme::Hub),
];

/// A URL in its parts.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub scheme: Scheme,
    /// The URL of the bucket, the web server, or the hub's data set at a revision.
    pub root: &'a str,
    /// The root without its scheme, or on the hub `ORG/NAME[@REVISION]`.
    pub name: &'a str,
    /// The path below the root, with no slash at either end.
    pub key: &'a str,
}

impl<'a> Location<'a> {
    /// `None` for a local path.
    pub fn of(url: &'a str) -> Option<Self> {
        let (rest, scheme) =
            SCHEMES.iter().find_map(|&(start, scheme)| Some((url.strip_prefix(start)?, scheme)))?;
        let (rest, levels) = match scheme {
            Scheme::Hub => hub_levels(rest),
            _ => (rest, 1),
        };
        let end = rest.match_indices('/').nth(levels - 1).map_or(rest.len(), |(at, _)| at);
        let (name, key) = rest.split_at(end);
        Some(Self { scheme, root: &url[..url.len() - key.len()], name, key: key.trim_matches('/') })
    }
}

/// What follows `datasets/`, and how many of its levels name the data set and its revision.
fn hub_levels(rest: &str) -> (&str, usize) {
    let Some(rest) = rest.strip_prefix("datasets/") else { return ("", 1) };
    // These are the revisions whose slashes `huggingface_hub` takes unescaped.
    let mut levels = rest.split('/').skip(1);
    let is_ref = levels.next().is_some_and(|name| name.ends_with("@refs"))
        && matches!(levels.next(), Some("convert" | "pr"));
    (rest, if is_ref { 4 } else { 2 })
}

/// Checks a URL, and spells it as the job keeps it.
pub fn parse(url: &str) -> Result<String> {
    let after_scheme = url.split_once("://").map_or(url, |(_, rest)| rest);
    let user = &after_scheme[..user_bytes(after_scheme)];
    if user.contains(['/', '?', '#']) {
        fail!(Settings, "data: in the password of a URL, write / as %2F, ? as %3F and # as %23");
    }
    let shown = without_secrets(url);
    let Some(Location { scheme, name, .. }) = Location::of(url) else {
        let known = SCHEMES.map(|(start, _)| start).join(", ");
        fail!(
            Settings,
            "data: {shown} is a URL of an unknown kind; give a path, or one of {known}"
        );
    };
    match scheme {
        Scheme::Hub if !name.trim_end_matches('/').contains('/') => {
            fail!(Settings, "data: write {shown} as hf://datasets/ORG/NAME[@REVISION][/GLOB]")
        }
        _ if name.is_empty() => fail!(Settings, "data: {shown} names no bucket or server"),
        Scheme::Web if shown.ends_with('/') => {
            fail!(
                Settings,
                "data: {shown} is a folder, and a web server lists none: give each file's URL"
            )
        }
        Scheme::Web => Ok(url.to_owned()),
        _ if name.contains(':') => {
            fail!(Settings, "data: {shown} takes its keys and endpoint from the environment")
        }
        _ => Ok(url.trim_end_matches('/').to_owned()),
    }
}

/// A file is known by its URL without secrets, so two that differ only there would be read as one.
pub fn check_distinct<'a>(paths: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashMap::new();
    for path in paths {
        let shown = without_secrets(path);
        if seen.insert(shown.clone(), path).is_some_and(|other| other != path) {
            fail!(
                Settings,
                "data has {shown} twice, with different queries or passwords, and a file is known \
                 by the rest of its URL: download such files"
            );
        }
    }
    Ok(())
}

/// A path or URL as it may be shown and saved: without a password, and without a web URL's query,
/// which may be a signature.
pub fn without_secrets(url: &str) -> Cow<'_, str> {
    let Some((scheme, rest)) = url.split_once("://").filter(|_| !url.starts_with('/')) else {
        return url.into();
    };
    // In a store's URL, `?` is a wildcard.
    let has_query = Location::of(url).is_none_or(|location| location.scheme == Scheme::Web);
    let rest = if has_query { rest.split(['?', '#']).next().unwrap_or(rest) } else { rest };
    let authority = rest.split('/').next().unwrap_or(rest);
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..]).into()
}
