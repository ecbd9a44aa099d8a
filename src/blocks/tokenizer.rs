//! A job's tokenizer, fitted to its data: to the examples in it, and to what was tokenized before.

use std::path::Path;
use std::sync::Arc;

use super::source::Source;
use crate::catalog::read_templates;
use crate::error::{Error, Result, fail};
use crate::job::{Job, TokenChoice};
use crate::record::example::Example;
use crate::storage::open_each;
use crate::tokenize::{Definition, Tokenizer};

/// The tokenizer that is defined, or else what the manifests of prepared folders say of theirs.
pub fn for_sources(
    definition: Option<&Definition>,
    job: &Job,
    sources: &[Arc<Source>],
) -> Result<Tokenizer> {
    let prepared = || {
        let manifests = sources.iter().flat_map(|source| &source.listing.prepared);
        manifests.filter_map(|(folder, manifest)| Some((folder, manifest.tokenizer.as_ref()?)))
    };
    let tokenizer = match definition {
        Some(definition) => {
            let mut tokenizer = Tokenizer::build(definition, job)?;
            let firsts = open_each(sources, job.is_remote(), |source| source.first_example())?;
            let is_completion = |it: &&Example| it.conversation().is_none();
            let first = firsts.iter().flatten().min_by_key(is_completion);
            let is_declared = match job.version().is_first() {
                false => first.is_some() || job.has_pairs(),
                true => sources.iter().try_fold(false, |had, it| {
                    Ok::<_, Error>(had || it.had_examples_in_version_1()?)
                })?,
            };
            if first.is_some() || is_declared {
                let templates = read_templates(job, &sources[0].listing.storage)?;
                tokenizer.learn_examples(job, definition, templates, first, is_declared)?;
            }
            tokenizer
        }
        None => Tokenizer::for_ids(job, prepared().next().map(|(_, vocabulary)| vocabulary))?,
    };
    for (folder, theirs) in prepared() {
        let (folder, ours) = (folder.display(), tokenizer.vocabulary().unwrap_or(theirs));
        if theirs.digest != ours.digest {
            fail!(
                Settings,
                "{folder} was prepared with the tokenizer {:?}, whose files differ from those \
                     of {:?}: use one tokenizer for all the data",
                theirs.name,
                ours.name
            );
        }
        if job.eos != TokenChoice::Auto && theirs.eos_id != tokenizer.named_eos() {
            fail!(Settings, "{folder} was prepared with another eos: leave eos out");
        }
        if !job.bos.is_auto() && theirs.bos_id.is_none_or(|it| Some(it) != tokenizer.named_bos()) {
            fail!(Settings, "{folder} keeps the BOS that it was prepared with: leave bos out");
        }
    }
    let mut files = sources.iter().flat_map(|source| &source.listing.files);
    let has_known_eos = |path: &Path| prepared().any(|(folder, _)| path.parent() == Some(folder));
    let named = tokenizer.named_eos().map(|_| "eos").or(tokenizer.named_bos().map(|_| "bos"));
    if let Some(setting) = named
        && let Some(file) = files.find(|file| file.index.is_some() && !has_known_eos(&file.path))
    {
        let path = file.path.display();
        fail!(Settings, "{path} is a Megatron file, which is read as it is: leave {setting} out");
    }
    Ok(tokenizer)
}
