//! Daemons for people to read.

use serde_json::Value;

use super::values::{list, number, text};
use crate::cli::columns::align;
use crate::text::printable;

const COLUMNS: [&str; 10] = [
    "pid",
    "rank",
    "epoch",
    "step",
    "tokens/s",
    "fill",
    "ring",
    "waited",
    "held up by",
    "expand on",
];
const MAX_SOURCES: usize = 8;

pub fn render(daemons: &[Value]) -> String {
    if daemons.is_empty() {
        return "You have no daemon running on this machine.\n".to_owned();
    }
    let paragraph = |daemon| lines(daemon).iter().map(|line| printable(line) + "\n").collect();
    daemons.iter().map(paragraph).collect::<Vec<String>>().join("\n")
}

fn lines(daemon: &Value) -> Vec<String> {
    let (pid, readers) = (&daemon["pid"], list(&daemon["readers"]));
    if daemon["answers"] == false {
        return vec![format!("daemon {pid} does not answer; it may be stopped")];
    }
    let (uptime, megabytes) = (number(&daemon["uptime_s"]), number(&daemon["memory_bytes"]) / 1e6);
    let workers =
        daemon.get("workers").map_or("starting".into(), |count| format!("{count} workers"));
    let mut lines = vec![
        format!("daemon {pid}: up {uptime:.0} s, {workers}, {megabytes:.0} MB"),
        format!("  socket  {}", text(&daemon["socket"])),
        format!("  log     {}", text(&daemon["log"])),
    ];
    let [bytes, requests, retries, waited] =
        ["bytes", "requests", "retries", "wait_s"].map(|key| number(&daemon["network"][key]));
    if requests > 0.0 {
        lines.push(format!(
            "  network {:.0} MB in {requests} requests, {retries} retries, waited {waited:.1} s",
            bytes / 1e6
        ));
    }
    let [hits, misses, damaged, read, written] =
        ["hits", "misses", "damaged", "read_bytes", "written_bytes"]
            .map(|key| number(&daemon["cache"][key]));
    if hits + misses > 0.0 {
        let [read, written] = [read, written].map(|bytes| bytes / 1e6);
        lines.push(format!(
            "  cache   {hits} hits, {misses} misses, {damaged} damaged, {read:.0} MB read, \
             {written:.0} MB written"
        ));
    }
    let Some(first) = readers.first() else {
        let data = list(&daemon["data"]).iter().take(MAX_SOURCES);
        lines.extend(data.map(|path| format!("  data    {}", text(path))));
        lines.push("  no readers".to_owned());
        return lines;
    };
    let sources = list(&first["sources"]);
    lines.extend(sources.iter().take(MAX_SOURCES).map(|source| {
        let ([name, path], share) = (["name", "path"].map(|key| text(&source[key])), 100.0 * number(&source["share"]));
        let (tokens, passes) = (&source["tokens"], &source["passes"]);
        format!("  data    {path}: {share:.1}% of the tokens, {passes} passes, {tokens} tokens, as {name}")
    }));
    if sources.len() > MAX_SOURCES {
        lines.push(format!("          and {} more; see --json", sources.len() - MAX_SOURCES));
    }
    lines.push(format!("  tokens  {}", ledger(&first["read"])));

    let rows: Vec<_> =
        [COLUMNS.map(String::from)].into_iter().chain(readers.iter().map(row)).collect();
    lines.extend(align(&rows, 0).iter().map(|line| format!("  {line}")));
    lines
}

/// Where the tokens that were read have gone, as a sum.
fn ledger(read: &Value) -> String {
    let counts = read.as_object().into_iter().flatten().filter(|(_, count)| **count != 0);
    let fates = counts.filter_map(|(name, count)| Some((name.strip_suffix("_tokens")?, count)));
    let (repeated, fates): (Vec<_>, Vec<_>) = fates.partition(|(fate, _)| *fate == "repeated");
    let terms = |fates: Vec<(&str, &Value)>| -> Vec<String> {
        fates.iter().map(|(fate, count)| format!("{count} {fate}")).collect()
    };
    let left = [vec![format!("{} read", read["tokens"])], terms(repeated)].concat().join(" + ");
    if fates.is_empty() { left } else { format!("{left} = {}", terms(fates).join(" + ")) }
}

fn row(reader: &Value) -> [String; COLUMNS.len()] {
    [
        text(&reader["pid"]),
        format!("{}/{}", reader["rank"], reader["world_size"]),
        text(&reader["epoch"]),
        text(&reader["step"]),
        format!("{:.0}", number(&reader["tokens_per_s"])),
        format!("{:.2}%", 100.0 * number(&reader["fill"])),
        format!("{}/{}", reader["ready"], reader["slots"]),
        format!("{:.1} s", number(&reader["wait_s"])),
        reader["held_up_by"].as_str().unwrap_or("nothing").to_owned(),
        text(&reader["expand_on"]),
    ]
}
