//! The Hugging Face hub's address and cache, found as `huggingface_hub` finds them.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use reqwest::Url;

use crate::job::url::without_secrets;
use crate::storage::environment::{env, is_on};
use crate::storage::network::RequestFault;

pub struct Endpoint(Url);

impl Endpoint {
    pub fn from_env() -> Result<Self, RequestFault> {
        let text = env("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        match Url::parse(&text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Self(url)),
            _ => Err(RequestFault::Lasting(
                "HF_ENDPOINT is not a URL: start it with https://".into(),
            )),
        }
    }

    /// `path` is escaped already.
    pub fn url(&self, path: &str) -> Url {
        let mut url = self.0.clone();
        url.set_path(&format!("{}/{path}", self.0.path().trim_end_matches('/')));
        url
    }

    pub fn serves(&self, url: &Url) -> bool {
        url.origin() == self.0.origin()
    }

    /// Large files redirect to storage hosts, which must not see the token.
    pub fn headers(&self, url: &Url, token: Option<&str>) -> HeaderMap {
        let token = token.filter(|_| self.serves(url));
        let value = token.and_then(|token| format!("Bearer {token}").parse().ok());
        value.map(|value| (AUTHORIZATION, value)).into_iter().collect()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(without_secrets(self.0.as_str()).trim_end_matches('/'))
    }
}

/// The variable that forbids requests to the hub, if one does.
pub fn offline_variable() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_on(name))
}

/// How long the hub may send nothing, if the user has said.
pub fn silence() -> Option<Duration> {
    let seconds = env("HF_HUB_DOWNLOAD_TIMEOUT")?.parse::<u32>().ok()?;
    Some(Duration::from_secs(seconds.into()))
}

pub fn cache_folder() -> PathBuf {
    let named = env_path("HF_HUB_CACHE").or_else(|| env_path("HUGGINGFACE_HUB_CACHE"));
    named.unwrap_or_else(|| hub_home().join("hub"))
}

/// Whether `name` is safe as one part of a path or a URL.
pub fn is_plain_name(name: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !name.is_empty() && !name.starts_with('.') && name.bytes().all(plain)
}

pub fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn env_path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env(name)?);
    Some(path.strip_prefix("~").map_or(path.clone(), |rest| user_home().join(rest)))
}

fn user_home() -> PathBuf {
    std::env::home_dir().unwrap_or_else(std::env::temp_dir)
}

pub fn hub_home() -> PathBuf {
    let caches = || env_path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    env_path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}
