//! Numbers as people read them.

use indicatif::HumanCount;

pub fn count(count: u64) -> String {
    HumanCount(count).to_string()
}

/// A share with enough digits that a small one does not look like none.
pub fn percent(share: f64) -> String {
    let decimals = if share > 0.0 { (-(100.0 * share).log10().floor()).max(1.0) } else { 0.0 };
    format!("{:.*}%", decimals as usize, 100.0 * share)
}

/// A number in a few characters, such as 1.5 M, for the axis of a plot.
pub fn brief(number: f64) -> String {
    let units = [(1e12, " T"), (1e9, " B"), (1e6, " M"), (1e3, " k")];
    let (size, unit) = units.into_iter().find(|it| number >= it.0).unwrap_or((1.0, ""));
    format!("{}{unit}", (number / size * 1000.0).round() / 1000.0)
}
