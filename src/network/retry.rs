//! When a request is made again.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use http::HeaderMap;

use super::runtime::{COUNTERS, USUAL_PATIENCE};
use super::{Fault, Network};

/// The pause doubles with each retry, unless the server says how long it should be.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// A server that has never answered is more likely misspelt than busy.
const TRIES_TO_REACH: u32 = 3;

/// The retries of one request.
pub struct Retries {
    tries: u32,
    most_tries: u32,
    started: Instant,
    patience: Duration,
}

impl Retries {
    pub fn at_most(most_tries: u32) -> Self {
        Self { tries: 0, most_tries, started: Instant::now(), patience: USUAL_PATIENCE }
    }

    /// The pause after a try that ended in `fault`, or why there is no further try.
    pub fn next_pause(&mut self, fault: &Fault) -> Result<Duration, String> {
        self.tries += 1;
        let left = self.patience.saturating_sub(self.started.elapsed());
        if self.tries == self.most_tries || left.is_zero() {
            let seconds = self.started.elapsed().as_secs_f64();
            return Err(format!("after {} tries in {seconds:.0} seconds", self.tries));
        }
        let asked = if let Fault::Status(it) = fault { asked_pause(it.headers()) } else { None };
        let pause = match asked {
            Some(asked) if asked > left => {
                return Err(format!("and asks for a pause of {} seconds", asked.as_secs()));
            }
            Some(asked) => asked.max(FIRST_PAUSE),
            None => (FIRST_PAUSE * (1 << (self.tries - 1).min(8))).min(LONGEST_PAUSE).min(left),
        };
        COUNTERS.retries.fetch_add(1, Relaxed);
        // Machines that were refused together must not all come back together.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(pause + pause.min(Duration::from_secs(4)) / 4000 * (now.subsec_micros() % 1000))
    }
}

/// Makes a request until it succeeds, fails for good, or has used up the patience. `has_answered`
/// remembers whether its server was ever reached.
pub async fn patiently<T, F: Future<Output = Result<T, Fault>>>(
    has_answered: &AtomicBool,
    request: impl Fn() -> F,
) -> Result<T, Fault> {
    let (network, mut retries) = (Network::get()?, None);
    loop {
        let permit = network.permits.acquire().await;
        let retries = retries.get_or_insert_with(|| Retries {
            patience: network.patience,
            ..Retries::at_most(u32::MAX)
        });
        let outcome = request().await;
        drop(permit);
        if !matches!(outcome, Err(Fault::Unreached(_))) {
            has_answered.store(true, Relaxed);
        }
        let fault = match outcome {
            Err(fault) if fault.may_pass() => fault,
            outcome => return outcome,
        };
        if !has_answered.load(Relaxed) && retries.tries + 1 >= TRIES_TO_REACH {
            return Err(Fault::Lasting(format!("{fault}. Check the address and the network")));
        }
        let pause = retries.next_pause(&fault).map_err(|end| {
            Fault::Lasting(format!(
                "{fault} {end}. Start again, from a saved state if there is one, when the server \
                 and the network are well"
            ))
        })?;
        // Single faults are the network's daily life, and only a run of them is news.
        if retries.tries > 2 || pause > LONGEST_PAUSE {
            tracing::warn!("{fault}: trying again in {pause:.1?}");
        }
        tokio::time::sleep(pause).await;
    }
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
