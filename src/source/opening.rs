//! Finding out what a source's files are.

use std::sync::Arc;

use crate::error::{Result, error, fail};
use crate::format::{self, DataFile, Layout};
use crate::job::Format;
use crate::record::parser::Syntax;

/// Files are opened this many at a time, because on a network the waiting is most of the cost.
const OPENING_THREADS: usize = 8;
const FILES_A_THREAD: usize = 16;

/// The layouts of all `files`, or the error of the first that has none.
pub fn layouts(files: &[Arc<DataFile>], prefer_ids: bool) -> Result<Vec<Layout>> {
    let open =
        |file: &Arc<DataFile>| format::open(file, prefer_ids).map_err(|it| it.at(&file.path));
    let layouts = open_each(files, open)?;

    // A text that happens to hold only numbers must not pass for ids, nor ids for text.
    let guessed = |syntax| {
        let is_it = |at: &usize| layouts[*at].records().is_some_and(|it| it.syntax() == syntax);
        (0..files.len()).filter(|&at| files[at].format == Format::Auto).find(is_it)
    };
    if let (Some(ids), Some(text)) = (guessed(Syntax::IdLines), guessed(Syntax::Whole))
        && (files[text].size() > 0 || !prefer_ids)
    {
        fail!(
            Data,
            "{} looks like token ids and {} like text: set format to \"ids\" or \"text\"",
            files[ids].path.display(),
            files[text].path.display()
        );
    }
    Ok(layouts)
}

/// What `open` gives for each of `files`, in order, or the first error.
pub fn open_each<F: Sync, T: Send>(
    files: &[F],
    open: impl Fn(&F) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let open = &|files: &[F]| files.iter().map(&open).collect::<Result<Vec<_>>>();
    let mut shares = files.chunks(files.len().div_ceil(OPENING_THREADS).max(FILES_A_THREAD));
    let own = shares.next().unwrap_or_default();
    std::thread::scope(|scope| {
        let start = |share| std::thread::Builder::new().spawn_scoped(scope, move || open(share));
        let threads: Vec<_> = shares.map(start).collect();
        let mut opened = open(own)?;
        for thread in threads {
            let thread =
                thread.map_err(|cause| error!(System, "cannot start a thread: {cause}"))?;
            opened.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(opened)
    })
}
