//! When a request to the hub is made again.

use std::time::{Duration, SystemTime};

use ureq::http::HeaderMap;

const MAX_RETRIES: u32 = 5;
/// The pause doubles with each retry, unless the hub says how long it should be.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// The hub counts requests over five minutes, and one such period is waited out.
const MAX_TOTAL_PAUSE: Duration = Duration::from_secs(360);

/// The retries of one file.
#[derive(Default)]
pub struct Retries {
    count: u32,
    paused: Duration,
}

impl Retries {
    /// The pause before the next try, or why there is none. The hub may have `asked` for a length.
    pub fn next_pause(&mut self, asked: Option<Duration>) -> Result<Duration, String> {
        if self.count == MAX_RETRIES {
            return Err(format!("after {} tries", MAX_RETRIES + 1));
        }
        let pause = asked.unwrap_or(FIRST_PAUSE * (1 << self.count));
        if pause > MAX_TOTAL_PAUSE - self.paused {
            return Err(format!("and asks for a pause of {} seconds", pause.as_secs()));
        }
        self.count += 1;
        self.paused += pause;
        // Machines that were refused together must not all come back together.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(pause + pause.min(Duration::from_secs(4)) / 4000 * (now.subsec_micros() % 1000))
    }
}

/// The longer of the pauses that a response's `Retry-After` and `RateLimit` ask for.
pub fn asked_pause(headers: &HeaderMap) -> Option<Duration> {
    let values = |name| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let limits = values("ratelimit").flat_map(|list| list.split(',')).filter_map(time_to_reset);
    values("retry-after").filter_map(time_until).chain(limits).max()
}

/// From a number of seconds, or a date.
fn time_until(retry_after: &str) -> Option<Duration> {
    retry_after.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = SystemTime::from(chrono::DateTime::parse_from_rfc2822(retry_after).ok()?);
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

/// From a limit such as `"resolvers";r=0;t=55`. Every response has one, so only `r=0` asks for a pause.
fn time_to_reset(limit: &str) -> Option<Duration> {
    let number = |key| limit.split(';').find_map(|it| it.trim().strip_prefix(key)?.parse().ok());
    (number("r=")? == 0).then_some(Duration::from_secs(number("t=")?))
}
