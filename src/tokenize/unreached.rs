//! Files of a model that could not be asked for.

use std::path::PathBuf;

use crate::error::{Result, fail};

/// Files that a model may have: the cache lacks them, and the hub could not be asked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unreached {
    pub files: Vec<String>,
    pub cause: String,
    /// Where the cache has the model's other files.
    pub folder: PathBuf,
}

impl Unreached {
    /// Names the unreached files that `matter`, if there are any, with the cause and the next step.
    pub fn describe(&self, matter: impl Fn(&str) -> bool) -> Option<String> {
        let files: Vec<_> = self.files.iter().map(String::as_str).filter(|it| matter(it)).collect();
        (!files.is_empty()).then(|| {
            format!(
                "the model may have {}, which the cache lacks, and {}. Run the job once with this \
                 cache on a machine that reaches the hub, or set tokenizer to {} to do without",
                files.join(" and "),
                self.cause,
                self.folder.display()
            )
        })
    }

    /// Refuses the tokenizer `name` if an unreached file would `matter`, as other machines would get
    /// other rows. With `setting`, it would not.
    pub fn refuse(
        &self,
        name: &str,
        matter: impl Fn(&str) -> bool,
        setting: Option<&str>,
    ) -> Result<()> {
        let Some(cause) = self.describe(matter) else { return Ok(()) };
        let cure = setting.map_or(String::new(), |it| format!(". Or set {it}"));
        fail!(Settings, "the tokenizer {name:?} may differ on other machines: {cause}{cure}")
    }
}
