//! Which split a file belongs to, as far as its path tells.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::error::{Result, fail};
use crate::job::{ALL_SPLITS, Job, TRAIN_SPLIT, VALIDATION_SPLIT};
use crate::text::quoted_list;

/// The words that give a split. Those of the `datasets` library are all among them.
const WORDS: [(&str, &[&str]); 3] = [
    (TRAIN_SPLIT, &["train", "training", "trainset"]),
    (VALIDATION_SPLIT, &["validation", "valid", "val", "dev", "validset", "valset", "devset"]),
    (
        "test",
        &["test", "testing", "eval", "evaluation", "testset", "evalset", "devtest", "heldout"],
    ),
];

/// A set of the splits in [`WORDS`], with a bit for each.
type Splits = u8;
const TRAIN: Splits = 1;

/// The splits that the words of a path name. Anything but a letter ends a word.
fn splits_in(path: &Path) -> Splits {
    let bytes = path.as_os_str().as_encoded_bytes();
    let words = bytes.split(|byte| byte.is_ascii() && !byte.is_ascii_alphabetic());
    words.fold(0, |splits, word| splits | split_of(word))
}

fn split_of(word: &[u8]) -> Splits {
    // Between the digits of a name, most words are empty.
    if word.len() < 3 {
        return 0;
    }
    let is_it =
        |known: &&str| known.len() == word.len() && known.as_bytes().eq_ignore_ascii_case(word);
    WORDS.iter().position(|(_, words)| words.iter().any(is_it)).map_or(0, |at| 1 << at)
}

/// Whether all of a job's data is of splits for validation or tests.
pub fn is_held_out(job: &Job) -> bool {
    let mut splits = job.data.iter().map(|it| Path::new(it.split.as_deref().unwrap_or_default()));
    splits.all(|split| names_a_split(split) && splits_in(split) & TRAIN == 0)
}

pub fn names_a_split(path: &Path) -> bool {
    splits_in(path) != 0
}

/// Whether a file is named like `train.txt`, as opposed to `train_log.txt`.
pub fn is_only_a_split(name: &Path) -> bool {
    name.file_prefix().is_some_and(|stem| split_of(stem.as_encoded_bytes()) != 0)
}

/// The path below `base`. This compares no components, as there may be a million paths.
pub fn below<'a>(base: &Path, path: &'a Path) -> &'a Path {
    let rest = path.to_str().zip(base.to_str()).and_then(|(path, base)| path.strip_prefix(base));
    match rest {
        Some(rest) => Path::new(rest.trim_start_matches('/')),
        None => path.strip_prefix(base).unwrap_or(path),
    }
}

/// A file that is named for a held-out split, if another of `files` is named for training.
pub fn held_out_beside_training<'a>(files: &[&'a Path]) -> Option<&'a Path> {
    let holds_all = |folder: &&Path| files.iter().all(|file| file.starts_with(folder));
    let base = files.first()?.ancestors().skip(1).find(holds_all).unwrap_or(Path::new(""));
    let splits = telling(files.iter().map(|file| splits_in(below(base, file))).collect());
    let held_out = splits.iter().position(|&it| it & !TRAIN != 0)?;
    splits.contains(&TRAIN).then(|| files[held_out])
}

/// Drops the words that all files share, as in `training/train.jsonl` and `training/test.jsonl`.
fn telling(mut splits: Vec<Splits>) -> Vec<Splits> {
    let shared = splits.iter().fold(Splits::MAX, |shared, it| shared & it);
    splits.iter_mut().filter(|it| **it != shared).for_each(|it| *it &= !shared);
    splits
}

/// The files that one path of `data` has led to.
pub struct SplitNames<'a> {
    /// The path, as messages show it.
    pub shown: &'a Path,
    /// Only what lies below this folder tells a file's split.
    pub base: &'a Path,
    pub files: Vec<&'a Path>,
    /// The folders of saved `DatasetDict`s, in which each subfolder is a split.
    pub saved: &'a [PathBuf],
}

impl SplitNames<'_> {
    /// For each file, whether it belongs to the `wanted` split. Without one, the layout must leave no
    /// doubt about which files are for training.
    pub fn choose(&self, wanted: Option<&str>) -> Result<Vec<bool>> {
        let (shown, name) = (self.shown.display(), wanted.unwrap_or(TRAIN_SPLIT));
        if name == ALL_SPLITS || self.files.is_empty() {
            return Ok(vec![true; self.files.len()]);
        }
        let stated: Vec<_> = self.files.iter().map(|file| self.stated_split(file)).collect();
        // `data/en-00000-of-00002` states no split, unless one beside it states the wanted one.
        let stating = BTreeSet::from_iter(stated.iter().flatten().filter(|it| it.1 == name));
        let stated_at =
            |at: usize| Some(stated[at].filter(|it| stating.contains(&(it.0, name)))?.1);
        let words: Vec<_> = self.files.iter().map(|it| splits_in(below(self.base, it))).collect();
        // A glob such as `{train,test}.jsonl` asks for the splits that it spells.
        let spelled = splits_in(below(self.base, self.shown));
        let is_asked_for = words.iter().all(|&it| it == words[0])
            || words.iter().all(|&it| it & !spelled & !TRAIN == 0);
        if wanted.is_none() && stating.is_empty() && is_asked_for {
            return Ok(vec![true; words.len()]);
        }
        let (splits, asked) = (telling(words.clone()), split_of(name.as_bytes()));
        let is_taken = |at: usize| match stated_at(at) {
            Some(split) => split == name,
            None if splits[at] == 0 => name == TRAIN_SPLIT,
            None => splits[at] & asked != 0,
        };
        let taken: Vec<_> = (0..splits.len()).map(is_taken).collect();
        let by_words = || (0..splits.len()).filter(|&at| stated_at(at).is_none());
        let path = |at: usize| self.files[at].display();
        if let Some(at) = by_words().find(|&at| taken[at] && splits[at].count_ones() > 1) {
            fail!(
                Settings,
                "{} is named for more than one split: give a folder or a glob that has only the \
                 files to read, and set split to \"all\"",
                path(at)
            );
        }
        let is_unclear =
            by_words().any(|at| words[at] == 0 || (words[at] & TRAIN != 0 && words[at] != TRAIN));
        let held_out = taken.iter().position(|taken| !taken);
        if let Some(at) = held_out.filter(|_| wanted.is_none() && is_unclear) {
            fail!(
                Settings,
                "{} is named like held-out data, and the names in {shown} do not settle what is \
                 for training: set split to \"train\" to leave out such files, or to \"all\" to \
                 train on them too",
                path(at)
            );
        }
        if !taken.contains(&true) {
            let has = |at: &usize| splits.iter().any(|&it| it.max(TRAIN) & (1 << at) != 0);
            let by_words = (0..WORDS.len()).filter(has).map(|at| WORDS[at].0);
            let known = BTreeSet::from_iter(by_words.chain(stated.iter().flatten().map(|it| it.1)));
            return no_such_split(self.shown, name, known);
        }
        Ok(taken)
    }

    /// The folder and the split of `data/SPLIT-00000-of-00010.*`, or of a saved `DatasetDict`'s file.
    fn stated_split<'a>(&'a self, file: &'a Path) -> Option<(&'a str, &'a str)> {
        if let Some(saved) = self.saved.iter().find(|saved| file.starts_with(saved)) {
            return Some((saved.to_str()?, below(saved, file).to_str()?.split_once('/')?.0));
        }
        let (folder, name) = below(self.base, file).to_str()?.rsplit_once('/')?;
        let name = Some(name).filter(|_| folder == "data" || folder.ends_with("/data"))?;
        let (split, number) = name.split_once("-of-")?.0.rsplit_once('-')?;
        (number.len() == 5 && number.bytes().all(|it| it.is_ascii_digit()))
            .then_some((folder, split))
    }
}

pub fn no_such_split<'a, T>(
    folder: &Path,
    wanted: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Result<T> {
    let known = quoted_list(known.into_iter().chain([ALL_SPLITS]));
    let cure = match wanted {
        VALIDATION_SPLIT => {
            ". To cut one out of it, set holdout, for training too. To validate a mixture without it, \
             give data with only the other sources"
        }
        _ => "",
    };
    fail!(
        Settings,
        "{} has no split {wanted:?}: set split to one of {known}{cure}",
        folder.display()
    )
}
