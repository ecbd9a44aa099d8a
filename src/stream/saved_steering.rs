//! A source's `exclude`, `keep` and `fim_rate` in a state, and back.
//!
//! A replan draws the state's window again, which takes the ids that were excluded then. A state has
//! room only for a short list. A long one is found by its digest: at the start of a new list, or in
//! the file that it was read from.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::sync::Arc;

use super::packed;
use crate::blocks::Source;
use crate::catalog::{
    EntrySteering, Exclusions, IdList, Inputs, Keep, Listing, Steering, first_files,
};
use crate::error::{Result, damaged_state, fail};
use crate::job::ExcludeList;
use crate::record::DocumentId;
use crate::record::recipe::ValueRules;
use crate::state::{SavedEntrySteering, SavedList, SavedSource, SavedSteering};

/// A state holds the ids of a list of up to this many.
const SHORT_LIST: usize = 1000;
/// No state unpacks to more excluded files than fit in this.
const MAX_FILES_BYTES: u64 = 64 << 20;

/// One for each source. Only the first that has a list holds its ids.
pub fn save(sources: &[Arc<Source>]) -> Vec<Option<SavedSteering>> {
    let mut held = HashSet::new();
    let mut save_one = |steering: &Steering| {
        let entries = steering.by_first_file(|entry| {
            let list = |it: &Arc<IdList>| SavedList {
                count: it.ids.len(),
                digest: it.digest,
                path: it.path.clone(),
                ids: None,
            };
            let keep = entry.keep.as_ref().map(|keep| keep.text.clone());
            let values = entry.values.as_ref().map(|it| (it.carry.clone(), it.loss_weight.clone()));
            let (carry, loss_weight) = values.unwrap_or_default();
            let lists = entry.lists.iter().map(list).collect();
            SavedEntrySteering { keep, fim: entry.fim.clone(), lists, carry, loss_weight }
        });
        let files = serde_json::json!(steering.files).to_string();
        let files = (!steering.files.is_empty()).then(|| packed::pack(files.as_bytes()));
        let mut saved = SavedSteering { entries, files };
        for list in
            lists_of(&mut saved).filter(|it| it.count <= SHORT_LIST && held.insert(it.digest))
        {
            let own = steering.lists().find(|own| own.digest == list.digest);
            let ids = own.into_iter().flat_map(|own| &own.ids);
            let mut ids = Vec::from_iter(ids.map(|id| id.value()));
            ids.sort_unstable();
            list.ids = Some(packed::pack(bytemuck::cast_slice(&ids)));
        }
        saved
    };
    let is_set = |steering: &Steering| steering.is_set() || steering.has_fim();
    sources.iter().map(|it| is_set(&it.steering).then(|| save_one(&it.steering))).collect()
}

/// Finds the lists that a state's sources had.
pub struct FormerLists<'a> {
    /// The steering of each source of the new job.
    present: &'a [Arc<Steering>],
    found: HashMap<u64, Arc<IdList>>,
}

impl<'a> FormerLists<'a> {
    pub fn new(present: &'a [Arc<Steering>]) -> Self {
        Self { present, found: HashMap::new() }
    }

    /// The steering that `source` had over the files of `listing`.
    pub fn steering(&mut self, source: &SavedSource, listing: &Listing) -> Result<Arc<Steering>> {
        let Some(SavedSteering { entries, files }) = &source.steering else {
            return Ok(Arc::default());
        };
        let mut restore = |saved: &SavedEntrySteering| {
            let keep = saved.keep.as_deref().map(Keep::compile).transpose();
            let keep = keep.map_err(|cause| damaged_state(&cause))?;
            let lists = saved.lists.iter().map(|list| self.find(list)).collect::<Result<_>>()?;
            let values = ValueRules::compile(&saved.carry, saved.loss_weight.as_deref());
            let values = values.map_err(|cause| damaged_state(&cause))?.map(Arc::new);
            Ok(EntrySteering {
                keep,
                fim: saved.fim.clone(),
                lists,
                values,
                ..EntrySteering::default()
            })
        };
        let restored = entries.iter().map(|(_, it)| restore(it)).collect::<Result<Vec<_>>>()?;
        let count = listing.files.iter().map(|file| file.entry + 1).max().unwrap_or(0);
        let of_entry = |first_file: Option<u32>| {
            let at = entries.iter().rposition(|(first, _)| Some(*first) <= first_file);
            EntrySteering { first_file, ..at.map(|at| restored[at].clone()).unwrap_or_default() }
        };
        let unpack = |text: &str| {
            let files = packed::unpack(text).map(|bytes| bytes.take(MAX_FILES_BYTES));
            let files = files.and_then(|bytes| serde_json::from_reader(bytes).ok());
            files.ok_or_else(|| damaged_state(&"its excluded files cannot be decoded"))
        };
        Ok(Arc::new(Steering {
            entries: first_files(listing, count).into_iter().map(of_entry).collect(),
            files: files.as_deref().map(unpack).transpose()?.unwrap_or_default(),
        }))
    }

    fn find(&mut self, saved: &SavedList) -> Result<Arc<IdList>> {
        if let Some(list) = self.found.get(&saved.digest) {
            return Ok(list.clone());
        }
        let start_of = |list: &Arc<IdList>| {
            let start = match list.ids.len() == saved.count {
                true => list.clone(),
                false => Arc::new(list.ids.get(..saved.count)?.iter().copied().collect()),
            };
            Some(start).filter(|it| it.digest == saved.digest)
        };
        let in_state = || start_of(&Arc::new(unpack_ids(saved.ids.as_deref()?)?));
        let in_job = || {
            let (lists, mut tried) =
                (self.present.iter().flat_map(|it| it.lists()), HashSet::new());
            lists.filter(|list| tried.insert(Arc::as_ptr(list))).find_map(start_of)
        };
        let in_file =
            || start_of(&Exclusions::read(&ExcludeList::File(saved.path.clone()?)).ok()?.ids);
        let Some(list) = in_state().or_else(in_job).or_else(in_file) else {
            let (count, cure) = (saved.count, "Put new ids after the old ones");
            let other_cure = match &saved.path {
                Some(path) => format!("restore {path}, and give the new list another name"),
                None => "to change a long list freely, keep each version in a file".into(),
            };
            fail!(
                State,
                "the {count} ids that exclude had when the state was saved are needed once more, to \
                 tell what was delivered, and are too many for a state to hold. {cure}; or {other_cure}"
            );
        };
        Ok(self.found.entry(saved.digest).or_insert(list).clone())
    }
}

/// A warning, if a replan lets documents come again that the `known` sources had excluded. Each has its
/// index in `inputs`.
pub fn warn_of_returns<'a>(
    known: impl Iterator<Item = (&'a SavedSource, usize)>,
    inputs: &Inputs,
) -> Result<Option<String>> {
    let (mut lists, mut ids, mut files) = (FormerLists::new(&inputs.steering), HashSet::new(), 0);
    let mut compared = HashSet::new();
    for (source, index) in known.filter(|(source, _)| source.steering.is_some()) {
        let (was, is) = (lists.steering(source, &inputs.listings[index])?, &inputs.steering[index]);
        files += was.files.difference(&is.files).filter(|it| !is.excludes_file(it.0)).count();
        let mut kept = Vec::from_iter(is.lists());
        kept.sort_by_key(|list| list.digest);
        kept.dedup_by_key(|list| list.digest);
        let digests = Vec::from_iter(kept.iter().map(|list| list.digest));
        // Thousands of sources may share one long list.
        for list in was.lists().filter(|it| compared.insert((it.digest, digests.clone()))) {
            ids.extend(
                list.ids.iter().filter(|&&id| !kept.iter().any(|it| it.contains(id))).copied(),
            );
        }
    }
    Ok((files + ids.len() > 0).then(|| {
        format!(
            "this replan takes {} ids and {files} files off exclude, so their documents will be \
             trained on. To keep them out, give the old list together with the new",
            ids.len()
        )
    }))
}

/// Gives every source the ids that only one of them holds, so that any can be taken by itself.
pub fn share_ids(sources: &mut [SavedSource]) {
    let mut held = HashMap::new();
    let all = sources.iter_mut().flat_map(|source| &mut source.steering);
    for list in all.flat_map(lists_of) {
        list.ids = held.entry(list.digest).or_insert(list.ids.take()).clone();
    }
}

fn lists_of(saved: &mut SavedSteering) -> impl Iterator<Item = &mut SavedList> {
    saved.entries.iter_mut().flat_map(|(_, entry)| &mut entry.lists)
}

fn unpack_ids(text: &str) -> Option<IdList> {
    let mut bytes = Vec::new();
    packed::unpack(text)?.take(8 * SHORT_LIST as u64).read_to_end(&mut bytes).ok()?;
    bytes.as_chunks().0.iter().map(|&id| DocumentId::new(u64::from_le_bytes(id))).collect()
}
