//! A job from flags and a TOML file. The flags are made from the catalog of settings.

use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Command};
use serde_json::Value;

use crate::error::{Result, error, fail};
use crate::job;
use crate::job::{JOB_SETTINGS, Job, Setting, SettingKind, Settings};
use crate::text::without_bom;

const JOB_FILE_VERSION: u64 = 1;
const USUAL_SEQ_LEN: u32 = 2048;
const MAX_JOB_FILE_BYTES: u64 = 64 << 20;

/// The job's settings as the command line gave them.
pub struct JobArguments {
    flags: Settings,
    file: Option<PathBuf>,
}

impl JobArguments {
    /// Returns the file's settings, overridden by the flags. Paths are relative to the working
    /// folder.
    pub fn settings(self) -> Result<Settings> {
        let Some(file) = &self.file else { return Ok(self.flags) };
        job::put_over(read_job_file(file)?, self.flags, &job::working_folder())
    }

    pub fn has_file(&self) -> bool {
        self.file.is_some()
    }
}

/// Parses a job with a default `seq_len`, for a command that is useful before its user has chosen one.
pub fn job_with_any_rows(mut settings: Settings) -> Result<Job> {
    settings.entry("seq_len").or_insert(USUAL_SEQ_LEN.into());
    Job::parse(&settings, &job::working_folder())
}

impl clap::Args for JobArguments {
    fn augment_args(command: Command) -> Command {
        let data =
            Arg::new("DATA").num_args(0..).help("Files, folders or globs, or a .toml job file");
        let file = Arg::new("job").long("job").value_name("FILE");
        let file = file.help("A TOML file of job settings; flags override it");
        let flags = JOB_SETTINGS.iter().map(|setting| flag(setting).help_heading("Job settings"));
        command.arg(data).arg(file).args(flags)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for JobArguments {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = given(matches, JOB_SETTINGS);
        let mut file = matches.get_one::<String>("job").map(PathBuf::from);
        for path in matches.get_many::<String>("DATA").into_iter().flatten() {
            if file.is_none() && path.to_lowercase().ends_with(".toml") {
                file = Some(path.into());
            } else if let Value::Array(data) = flags.entry("data").or_insert(Value::Array(vec![])) {
                data.push(path.as_str().into());
            }
        }
        Ok(Self { flags, file })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|arguments| *self = arguments)
    }
}

fn flag(&(name, kind, help): &Setting) -> Arg {
    let flag = Arg::new(name).long(name.replace('_', "-")).help(help);
    match kind {
        SettingKind::Text => flag.value_name("TEXT"),
        SettingKind::Number => flag.value_name("N").allow_negative_numbers(true),
        SettingKind::Flag => flag.value_name("BOOL").num_args(0..=1).default_missing_value("true"),
        SettingKind::List => flag.value_name("PATH").action(ArgAction::Append),
    }
}

/// The flags that were given. Text of the wrong type is passed on, for validation to name.
fn given(matches: &ArgMatches, table: &[Setting]) -> Settings {
    let value = |&(name, kind, _): &Setting| {
        let mut texts = matches.get_many::<String>(name)?.map(String::as_str);
        let value = match kind {
            SettingKind::List => texts.collect(),
            SettingKind::Text => texts.next()?.into(),
            SettingKind::Number | SettingKind::Flag => {
                let text = texts.next()?;
                let typed = serde_json::from_str(&text.to_lowercase().replace('_', "")).ok();
                typed.filter(|v: &Value| v.is_number() || v.is_boolean()).unwrap_or(text.into())
            }
        };
        Some((name.to_owned(), value))
    };
    table.iter().filter_map(value).collect()
}

/// Paths in the file are relative to the file, so they are made absolute here.
pub fn read_job_file(path: &Path) -> Result<Settings> {
    let failed = |cause: &dyn std::fmt::Display| error!(Settings, "{}: {cause}", path.display());
    if path.metadata().is_ok_and(|file| file.len() > MAX_JOB_FILE_BYTES) {
        return Err(failed(&"it is too large to be a job file"));
    }
    let text = std::fs::read_to_string(path).map_err(|cause| failed(&cause))?;
    let text = without_bom(&text);
    let mut settings: Settings = toml::from_str(text).map_err(|cause| {
        let before = cause.span().and_then(|span| text.as_bytes().get(..span.start));
        let line = before.map_or(0, |before| memchr::memchr_iter(b'\n', before).count()) + 1;
        error!(Settings, "{}, line {line}: {}", path.display(), cause.message().trim())
    })?;
    if let Some(version) = settings.remove("version").filter(|version| *version != JOB_FILE_VERSION)
    {
        fail!(
            Settings,
            "{} has version {version}, and this batchring reads {JOB_FILE_VERSION}",
            path.display()
        );
    }
    let file = std::path::absolute(path).map_err(|cause| failed(&cause))?;
    job::anchor_paths(&mut settings, file.parent().unwrap_or(&file)).map_err(|e| failed(&e))?;
    Ok(settings)
}
