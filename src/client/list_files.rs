//! The files that `exclude` was read from. Ranks must all change their lists at the same step, so an
//! edit waits for a replan, and the user is told of that.

use std::time::SystemTime;

use crate::text::printable;

/// Each file's path, and its size and time when it was last looked at.
pub struct ListFiles(Vec<(String, Option<(u64, SystemTime)>)>);

impl ListFiles {
    pub fn now(paths: &[String]) -> Self {
        Self(paths.iter().map(|path| (path.clone(), size_and_time(path))).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A warning for each file that has been edited since the last call.
    pub fn take_edits(&mut self) -> impl Iterator<Item = String> {
        self.0.iter_mut().filter_map(|(path, seen)| {
            let now = size_and_time(path);
            (std::mem::replace(seen, now) != now).then(|| {
                printable(&format!(
                    "exclude: {path} has changed, and this loader goes on with the list that it had. \
                     To take the new one, load a state with replan=True on every rank"
                ))
            })
        })
    }
}

fn size_and_time(path: &str) -> Option<(u64, SystemTime)> {
    let file = std::fs::metadata(path).ok()?;
    Some((file.len(), file.modified().ok()?))
}
