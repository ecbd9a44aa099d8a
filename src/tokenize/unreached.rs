//! Files of a model that could not be asked for.

/// Files that a model may have: the cache lacks them, and the hub could not be asked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unreached {
    pub files: Vec<String>,
    pub cause: String,
}

impl Unreached {
    /// Names the unreached files that `matter`, if there are any, with the cause and the next step.
    pub fn describe(&self, matter: impl Fn(&str) -> bool) -> Option<String> {
        let files: Vec<_> = self.files.iter().map(String::as_str).filter(|it| matter(it)).collect();
        (!files.is_empty()).then(|| {
            format!(
                "the model may have {}, which the cache lacks, and {}. Run the job once with this \
                 cache on a machine that reaches the hub, or give the tokenizer as a folder",
                files.join(" and "),
                self.cause
            )
        })
    }
}
