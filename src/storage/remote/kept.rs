//! Answers of a store that one machine asks for, and that all others find in the cache.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::task::spawn_blocking;

use crate::storage::cache::{Cache, CacheWait};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// The entry called `name`, which `fetch` makes unless another machine has or does.
pub async fn fetch_once<E>(
    cache: &Arc<Cache>,
    name: &str,
    fetch: impl Future<Output = Result<Bytes, E>>,
) -> Result<Bytes, E> {
    let (key, mut wait, mut pause) = (cache.key(name), CacheWait::of_needed(), FIRST_PAUSE);
    let claim = loop {
        let cache = cache.clone();
        let look = move || (cache.read_or_claim(key, None, &mut wait, |it| it.read_all()), wait);
        match spawn_blocking(look).await {
            Ok((Some(Ok(bytes)), _)) => return Ok(bytes.into()),
            Ok((Some(Err(claim)), _)) => break claim,
            Ok((None, left)) => wait = left,
            Err(_) => return fetch.await,
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    };
    let bytes = fetch.await?;
    let stored = bytes.clone();
    let _ = spawn_blocking(move || claim.publish(&[&stored])).await;
    Ok(bytes)
}
