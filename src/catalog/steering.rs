//! What `exclude`, `keep`, `fim_rate`, `carry` and `loss_weight` say of one source's documents.
//!
//! None takes a file from the listing or a document from its block, so positions mean the same
//! under any value of them.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::exclusions::{Exclusions, FilesByName, IdList};
use super::listing::Listing;
use super::splits::is_held_out;
use crate::error::{Result, fail};
use crate::format::megatron::origins;
use crate::job::{DataEntry, FimSettings, IgnoredFields, Job, LossWeight};
use crate::record::DocumentId;
use crate::record::recipe::{Expression, ValueRules, Wanted};
use crate::text::digest;

#[derive(Default)]
pub struct Steering {
    /// One for each of the source's entries of `data`, or none if nothing is set.
    pub entries: Vec<EntrySteering>,
    pub files: BTreeSet<ExcludedFile>,
}

#[derive(Clone, Default)]
pub struct EntrySteering {
    /// The index of its first file. Unlike its place in `data`, that outlasts the job.
    pub first_file: Option<u32>,
    pub keep: Option<Arc<Keep>>,
    pub fim: Option<FimSettings>,
    /// The job's lists and the entry's own, unless they are empty.
    pub lists: Vec<Arc<IdList>>,
    /// Whether its ids are known to be hashes, so that a wrong one can be told.
    pub has_hashes: bool,
    pub loss_weight: Option<LossWeight>,
    /// A record that fails these is left out, as one that fails `keep` is.
    pub values: Option<Arc<ValueRules>>,
}

/// A file by its index in the listing; and, to leave out only the documents that were prepared from
/// one raw file, that one's index in the folder's list.
pub type ExcludedFile = (u32, Option<u32>);

pub struct Keep {
    pub text: String,
    /// Every document's chance, unless an expression gives each its own.
    pub chance: f64,
    pub expression: Option<Arc<Expression>>,
}

impl Keep {
    pub fn compile(text: &str) -> Result<Arc<Self>> {
        let (chance, expression) = match text.parse() {
            Ok(chance) => (chance, None),
            Err(_) => (1.0, Some(Expression::compile("keep", text, Wanted::Number)?.into())),
        };
        Ok(Arc::new(Self { text: text.into(), chance, expression }))
    }
}

impl Steering {
    /// One for each source. It reads the lists as they are now.
    pub fn of_job(job: &Job, listings: &[Arc<Listing>]) -> Result<Vec<Arc<Self>>> {
        let mut all = Vec::from_iter(listings.iter().map(|_| Self::default()));
        let is_steered = |entry: &DataEntry| {
            entry.keep.is_some()
                || entry.exclude.is_some()
                || entry.fim_rate.is_some()
                || entry.loss_weight.is_some()
        };
        if job.exclude.is_none() && job.carry.is_empty() && !job.data.iter().any(is_steered) {
            return Ok(all.into_iter().map(Arc::new).collect());
        }
        let mut twice = listings.iter().flat_map(|listing| &listing.steered_twice);
        if let Some(file) = twice.next().filter(|_| !job.is_derived) {
            fail!(
                Settings,
                "two entries of data take {}, and differ in keep or exclude, or in fim_rate or \
                 loss_weight: give it to one of them, or give each a weight",
                file.display()
            );
        }
        let of_job = Exclusions::read_all(job.exclude.as_ref())?;
        let (mut keeps, mut raw_files) = (HashMap::new(), RawFiles::default());
        let mut values = HashMap::new();
        // `keep` steers training, and a replan may change it. What measures a run must stay fixed.
        let applies_keep = !is_held_out(job);
        for (source, entries) in job.source_entries().enumerate() {
            let first_files = first_files(&listings[source], entries.len());
            let was_keyed = listings[source].prepared.values().any(|it| it.has_id_key);
            for (at, entry) in entries.iter().enumerate() {
                let own = Exclusions::read_all(entry.exclude.as_ref())?;
                for own in &own {
                    let scope = Some((source, at));
                    exclude_files(own, job, listings, scope, &mut raw_files, &mut all)?;
                }
                let has_hashes = entry.id_key.is_none() && !was_keyed;
                if has_hashes {
                    own.iter().try_for_each(Exclusions::check_hashes)?;
                }
                let keep = entry.keep.as_deref().filter(|&text| text != "1" && applies_keep);
                let keep =
                    keep.map(|it| keeps.entry(it).or_insert_with(|| Keep::compile(it)).clone());
                let lists = of_job.iter().chain(&own).map(|list| list.ids.clone());
                let expression = entry.loss_weight.as_ref().and_then(LossWeight::expression);
                let compile = || Ok(ValueRules::compile(&job.carry, expression)?.map(Arc::new));
                all[source].entries.push(EntrySteering {
                    loss_weight: entry.loss_weight.clone(),
                    values: Result::clone(values.entry(expression).or_insert_with(compile))?,
                    first_file: first_files[at],
                    keep: keep.transpose()?,
                    fim: job.fim_of(entry),
                    lists: lists.filter(|list| !list.ids.is_empty()).collect(),
                    has_hashes,
                });
            }
        }
        for list in &of_job {
            exclude_files(list, job, listings, None, &mut raw_files, &mut all)?;
            if all.iter().flat_map(|it| &it.entries).all(|entry| entry.has_hashes) {
                list.check_hashes()?;
            }
        }
        Ok(all.into_iter().map(Arc::new).collect())
    }

    /// Whether it may leave out a document.
    pub fn is_set(&self) -> bool {
        let has_values = self.entries.iter().any(|entry| entry.values.is_some());
        !self.files.is_empty() || self.has_keep() || self.lists().next().is_some() || has_values
    }

    /// Whether the source's documents get their ids in this job.
    pub fn needs_ids(&self, job: &Job) -> bool {
        job.names_documents || self.is_set() || self.has_fim() || job.masking().is_some()
    }

    pub fn has_fim(&self) -> bool {
        self.entries.iter().any(|entry| entry.fim.is_some())
    }

    pub fn fim(&self, entry: usize) -> Option<&FimSettings> {
        self.entries.get(entry)?.fim.as_ref()
    }

    pub fn has_keep(&self) -> bool {
        self.entries.iter().any(|entry| entry.keep.is_some())
    }

    pub fn lists(&self) -> impl Iterator<Item = &Arc<IdList>> {
        self.entries.iter().flat_map(|entry| &entry.lists)
    }

    pub fn keep(&self, entry: usize) -> Option<&Keep> {
        self.entries.get(entry)?.keep.as_deref()
    }

    pub fn excludes_file(&self, file: u32) -> bool {
        self.files.contains(&(file, None))
    }

    pub fn excludes_id(&self, entry: usize, id: DocumentId) -> bool {
        self.entries.get(entry).is_some_and(|it| it.lists.iter().any(|list| list.contains(id)))
    }

    /// Refuses a list with an id that was meant for this document, which is not excluded.
    pub fn check_is_not_meant(&self, entry: usize, id: DocumentId) -> Result<()> {
        let entry = self.entries.get(entry).filter(|entry| entry.has_hashes);
        entry.iter().flat_map(|it| &it.lists).try_for_each(|list| list.check_is_not_meant(id))
    }

    /// What `value` gives for the entries in the order of their files, each with its first file. Equal
    /// neighbours are one, so that the way in which `data` is written does not show.
    pub fn by_first_file<T: PartialEq>(
        &self,
        value: impl Fn(&EntrySteering) -> T,
    ) -> Vec<(u32, T)> {
        let entries = self.entries.iter().filter_map(|it| Some((it.first_file?, value(it))));
        let mut entries = Vec::from_iter(entries);
        entries.sort_by_key(|&(first_file, _)| first_file);
        entries.dedup_by(|a, b| a.1 == b.1);
        entries
    }

    /// A digest of what it excludes, if anything. It is the same wherever the files and the lists lie.
    pub fn exclude_digest(&self) -> Option<String> {
        let digests = |it: &EntrySteering| Vec::from_iter(it.lists.iter().map(|list| list.digest));
        let is_set = !self.files.is_empty() || self.lists().next().is_some();
        is_set.then(|| {
            digest([serde_json::json!((self.by_first_file(digests), &self.files)).to_string()])
        })
    }

    pub fn fim_digest(&self) -> Option<String> {
        let all = || serde_json::json!(self.by_first_file(|it| it.fim.clone())).to_string();
        self.has_fim().then(|| digest([all()]))
    }

    pub fn loss_weight_digest(&self) -> Option<String> {
        let weights = self.by_first_file(|it| it.loss_weight.clone());
        let is_set = weights.iter().any(|it| it.1.is_some());
        is_set.then(|| digest([serde_json::json!(weights).to_string()]))
    }

    /// Each entry's `carry` and `loss_weight`, with what its examples may lose beside those.
    pub fn value_rules(&self, listing: &Listing) -> Vec<Option<(Arc<ValueRules>, IgnoredFields)>> {
        let of_entry = |entry: &EntrySteering| {
            let (rules, file) = (entry.values.clone()?, &listing.files[entry.first_file? as usize]);
            let used = rules.fields().flat_map(|it| it.names()).cloned().collect();
            Some((rules, IgnoredFields { used, ..file.recipe.ignored.clone() }))
        };
        self.entries.iter().map(of_entry).collect()
    }

    pub fn keep_digest(&self) -> Option<String> {
        let text = |it: &EntrySteering| it.keep.as_ref().map(|keep| keep.text.clone());
        self.has_keep().then(|| digest([serde_json::json!(self.by_first_file(text)).to_string()]))
    }
}

/// The first file of each of a listing's entries, unless earlier entries have all its files.
pub fn first_files(listing: &Listing, entries: usize) -> Vec<Option<u32>> {
    let mut firsts = vec![None; entries];
    for (at, file) in (0..).zip(&listing.files) {
        firsts[file.entry].get_or_insert(at);
    }
    firsts
}

/// The raw files of each prepared folder.
type RawFiles = HashMap<PathBuf, Vec<String>>;

/// Adds the files that a list names to their sources. The `scope` of an entry's own list is its source
/// and its index there.
fn exclude_files(
    list: &Exclusions,
    job: &Job,
    listings: &[Arc<Listing>],
    scope: Option<(usize, usize)>,
    raw_files: &mut RawFiles,
    all: &mut [Steering],
) -> Result<()> {
    if !list.names_files() {
        return Ok(());
    }
    let sources = || listings.iter().enumerate().filter(|it| scope.is_none_or(|at| at.0 == it.0));
    let files = |source: usize| {
        let files = (0..).zip(&listings[source].files);
        files.filter(move |(_, file)| scope.is_none_or(|at| at.1 == file.entry))
    };
    for (_, listing) in sources() {
        for folder in listing.prepared.keys() {
            if !raw_files.contains_key(folder) {
                raw_files.insert(folder.clone(), origins::raw_files(&listing.storage, folder)?);
            }
        }
    }
    let mut by_name = FilesByName::new();
    let mut add = |path, named| add_file(&mut by_name, path, named);
    for (source, listing) in sources() {
        files(source).for_each(|(at, file)| add(&file.path, Named::File(source, at)));
        listing.passed_over.iter().for_each(|(path, _)| add(path, Named::Unread));
        for folder in listing.prepared.keys() {
            let raw = (0..).zip(&raw_files[folder]);
            raw.for_each(|(at, path)| add(Path::new(path), Named::Raw(source, folder, at)));
        }
    }
    for named in list.named_among(&by_name, job.is_derived)? {
        match named {
            Named::File(source, file) => drop(all[source].files.insert((file, None))),
            Named::Raw(source, folder, raw) => {
                let parts = files(source).filter(|(_, file)| file.path.parent() == Some(folder));
                all[source].files.extend(parts.map(|(part, _)| (part, Some(raw))));
            }
            Named::Unread => {}
        }
    }
    Ok(())
}

/// What a name in a list stands for. The first number is a source.
#[derive(Clone, Copy)]
enum Named<'a> {
    File(usize, u32),
    /// A raw file of a prepared folder.
    Raw(usize, &'a Path, u32),
    /// A file that is not read anyway, such as one of another split.
    Unread,
}

fn add_file<'a>(files: &mut FilesByName<'a, Named<'a>>, path: &'a Path, named: Named<'a>) {
    files.entry(path.file_name().unwrap_or_default()).or_default().push((path, named));
}
