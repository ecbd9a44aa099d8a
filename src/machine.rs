//! How much memory this process can have. Taking more would not fail: the kernel would kill something.

use std::fs::read_to_string;
use std::path::Path;

/// A size in one of the files of /proc that have lines such as `MemAvailable:  1024 kB`.
pub fn kibibytes(file: &str, name: &str) -> Option<u64> {
    let text = read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

/// The machine's available memory, or the cap of this process's control group if that is lower.
pub fn available_bytes() -> u64 {
    capped("MemAvailable:")
}

/// All of the machine's memory, or the cap of this process's control group if that is lower.
pub fn limit_bytes() -> u64 {
    capped("MemTotal:")
}

fn capped(figure: &str) -> u64 {
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let caps =
        groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => Some((group, "/sys/fs/cgroup", "memory.max")),
            [_, "memory", group] => Some((group, "/sys/fs/cgroup/memory", "memory.limit_in_bytes")),
            _ => None,
        });
    let caps = caps.flat_map(|(group, root, file)| {
        let read = move |group: &Path| read_to_string(format!("{root}{}/{file}", group.display()));
        Path::new(group).ancestors().filter_map(move |group| read(group).ok()?.trim().parse().ok())
    });
    let machine = kibibytes("/proc/meminfo", figure).map(|size| size << 10);
    caps.chain(machine).min().unwrap_or(u64::MAX)
}
