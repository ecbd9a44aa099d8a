//! When a request is made again.

use std::time::{Duration, Instant, SystemTime};

use http::HeaderMap;

use super::fault::RequestFault;

/// The pause doubles with each retry, unless the server says how long it should be.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// How often a request may be made.
#[derive(Clone, Copy)]
pub struct Tries {
    pub most: u32,
    /// The limit for a server that has never answered, which is more likely misspelt than busy.
    pub to_reach: u32,
}

/// The retries of one request, from its first failure on.
pub struct Retries {
    made: u32,
    allowed: Tries,
    started: Instant,
    patience: Duration,
}

impl Retries {
    pub fn new(allowed: Tries, patience: Duration) -> Self {
        Self { made: 0, allowed, started: Instant::now(), patience }
    }

    /// The pause after a try that ended in `fault`, or the fault with which the request ends.
    pub fn next_pause(
        &mut self,
        fault: RequestFault,
        has_answered: bool,
    ) -> Result<Duration, RequestFault> {
        let asked = fault.response().and_then(|response| asked_pause(response.headers()));
        // A server that rations requests is well, and each window lets more of a job's machines in.
        if let (Some(429), Some(asked)) = (fault.status(), asked)
            && !asked.is_zero()
            && asked <= self.patience
        {
            (self.made, self.started) = (0, Instant::now() + asked);
            tracing::warn!("{fault}: trying again in {asked:.0?}{}", fault.remark());
            return Ok(scattered(asked));
        }
        self.made += 1;
        let left = self.patience.saturating_sub(self.started.elapsed());
        let is_late = self.made > 1 && left.is_zero();
        if !has_answered && (self.made >= self.allowed.to_reach || is_late) {
            return Err(fault.given_up(None));
        }
        if self.made == self.allowed.most || is_late {
            let (tries, seconds) = (self.made, self.started.elapsed().as_secs_f64());
            return Err(
                fault.given_up(Some(format!("after {tries} tries in {seconds:.0} seconds")))
            );
        }
        let pause = match asked {
            Some(asked) if asked > left => {
                let end = format!("and asks for a pause of {} seconds", asked.as_secs());
                return Err(fault.given_up(Some(end)));
            }
            Some(asked) => asked.max(FIRST_PAUSE),
            None => (FIRST_PAUSE * (1 << (self.made - 1).min(8))).min(LONGEST_PAUSE).min(left),
        };
        // Single faults are common and harmless, so only a run of them is logged.
        if self.made > 2 || pause > LONGEST_PAUSE {
            tracing::warn!("{fault}: trying again in {pause:.1?}");
        }
        Ok(scattered(pause))
    }
}

/// Machines that were refused together must not all come back together.
fn scattered(pause: Duration) -> Duration {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    pause + pause.min(Duration::from_secs(4)) / 4000 * (now.subsec_micros() % 1000)
}

/// The longer of the pauses that a response's `Retry-After` and `RateLimit` ask for.
fn asked_pause(headers: &HeaderMap) -> Option<Duration> {
    let values = |name| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let limits = values("ratelimit").flat_map(|list| list.split(',')).filter_map(time_to_reset);
    values("retry-after").filter_map(time_until).chain(limits).max()
}

/// The pause that `Retry-After` asks for, as a number of seconds or a date.
fn time_until(retry_after: &str) -> Option<Duration> {
    retry_after.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = SystemTime::from(chrono::DateTime::parse_from_rfc2822(retry_after).ok()?);
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

/// The pause that a limit such as `"resolvers";r=0;t=55` asks for. Every response has a limit, so
/// only `r=0` counts.
fn time_to_reset(limit: &str) -> Option<Duration> {
    let number = |key| limit.split(';').find_map(|it| it.trim().strip_prefix(key)?.parse().ok());
    (number("r=")? == 0).then_some(Duration::from_secs(number("t=")?))
}
