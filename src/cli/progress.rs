//! Progress through some bytes, on standard error: a bar in a terminal, and a rare line in a log.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{
    DecimalBytes, HumanCount, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle,
};

const LOG_INTERVAL: Duration = Duration::from_secs(30);
const TEMPLATE: &str =
    "{wide_bar} {percent:>3}% of {decimal_total_bytes}, {msg} tokens, {eta} left";

pub struct Progress {
    bar: ProgressBar,
    logged: Instant,
}

impl Progress {
    pub fn new(done_bytes: u64, total_bytes: u64) -> Self {
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        let bar = ProgressBar::new(total_bytes).with_style(style).with_position(done_bytes);
        bar.reset_eta();
        Self { bar: bar.with_finish(ProgressFinish::AndClear), logged: Instant::now() }
    }

    pub fn set(&mut self, done_bytes: u64, tokens: u64) {
        self.bar.set_position(done_bytes);
        if !self.bar.is_hidden() {
            self.bar.set_message(HumanCount(tokens).to_string());
        } else if self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            let [done, total] = [done_bytes, self.bar.length().unwrap_or(0)].map(DecimalBytes);
            let (tokens, left) = (HumanCount(tokens), HumanDuration(self.bar.eta()));
            let _ = writeln!(io::stderr(), "{done} of {total}, {tokens} tokens, {left} left");
        }
    }
}
