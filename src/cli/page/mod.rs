//! `--html`: one page that has no script and loads nothing.

use std::path::{Path, PathBuf};

use indicatif::DecimalBytes;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};

use super::figures::{brief, count, percent};
use super::output::print;
use crate::error::{Result, error, fail};
use crate::text::printable;

/// Checks the file of a page before the work starts.
pub fn parse_path(text: &str) -> Result<PathBuf> {
    let path = Path::new(text);
    let is_page = [".html", ".htm"].iter().any(|ending| text.to_lowercase().ends_with(ending));
    // Where the name is forgotten, the flag takes the data or the job file.
    if path.exists() && !is_page {
        fail!(Settings, "the page would replace it: give a name that ends in .html");
    }
    if path.parent().is_some_and(|folder| !Path::new(".").join(folder).is_dir()) {
        fail!(Settings, "its folder does not exist");
    }
    Ok(path.to_owned())
}

/// `body` is a template. Beside what that uses, `values` has `command`, `sources` and `warnings`.
pub fn write(path: &Path, body: &str, values: serde_json::Value) -> Result<()> {
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    environment.add_filter("printable", printable);
    environment.add_filter("count", count);
    environment.add_filter("percent", percent);
    environment.add_filter("brief", brief);
    environment.add_filter("bytes", |bytes: u64| DecimalBytes(bytes).to_string());
    let template = [include_str!("head.html"), body].concat();
    let page = environment.render_str(&template, Serde(values)).expect("the templates are tested");
    let shown = printable(&path.display().to_string());
    std::fs::write(path, page).map_err(|cause| error!(System, "cannot write {shown}: {cause}"))?;
    print(&format!("Wrote {shown}\n"))
}
