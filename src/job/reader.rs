//! The settings of one reader: which rows it gets, and in what form.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::known::Scope;
use super::ramp::{MAX_STEP_ROWS, Ramp};
use super::values::{self, Values, choose, one_or_many, wrong_value};
use super::{Place, Placement, Settings, launcher};
use crate::batch::{Dtype, Field, Form, IGNORED_LABEL, JobFields};
use crate::error::{Result, fail};

const MAX_STEP_TOKENS: u64 = 1 << 30;
const MAX_SLOTS: u64 = 1024;
const MAX_SEGMENTS: u64 = 1 << 24;

/// What happens to an epoch's incomplete last step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tail {
    Pad,
    Drop,
}

/// The kind of shared memory under a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backing {
    Auto,
    Memfd,
    Named,
}

/// What makes a step complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepSize {
    Rows(u32),
    /// Whole rows, up to the one with which their tokens reach this many.
    Tokens(u32),
}

/// The sizes of all a reader's steps. Each variant is named for its setting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum StepSizes {
    #[serde(rename = "global_batch_size")]
    Rows(Ramp),
    #[serde(rename = "global_batch_tokens")]
    Tokens(u32),
}

/// Checked reader settings. They serialize back into [`Settings`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ReaderSettings {
    pub micro_batch_size: u32,
    #[serde(flatten)]
    pub step_sizes: StepSizes,
    pub rank: u32,
    pub world_size: u32,
    /// Whether the Python package compares ranks without being asked.
    pub compare_ranks: bool,
    pub balance: bool,
    pub cp_rank: u32,
    pub cp_size: u32,
    pub tail: Tail,
    pub alignment: Option<u32>,

    pub max_segments: Option<u32>,
    #[serde(flatten)]
    pub form: Form,
    #[serde(flatten)]
    pub placement: Placement,
    pub slots: Option<usize>,
    pub ring_backing: Backing,
    pub timeout_s: Option<f64>,
}

impl ReaderSettings {
    /// As [`Self::parse`], with what is not given of the rank taken from the launcher.
    pub fn parse_in_trainer(mut settings: Settings, known: Option<Place>) -> Result<Self> {
        launcher::fill_in_place(&mut settings, known)?;
        Self::parse(&settings)
    }

    /// Checks everything that does not depend on the job.
    pub fn parse(settings: &Settings) -> Result<Self> {
        let values = Values::new(settings, Scope::Reader)?;
        let Some(micro_batch_size) = values.integer("micro_batch_size", 1..=MAX_STEP_ROWS)? else {
            fail!(Settings, "micro_batch_size is missing: give the number of rows in a batch");
        };
        let (rank, world_size) = parse_place(&values, "rank", "world_size")?;
        let (cp_rank, cp_size) = parse_place(&values, "cp_rank", "cp_size")?;
        Ok(Self {
            micro_batch_size,
            step_sizes: parse_step_sizes(&values, micro_batch_size, world_size)?,
            rank,
            world_size,
            compare_ranks: values.flag("compare_ranks")?.unwrap_or(true),
            balance: values.flag("balance")?.unwrap_or(true),
            cp_rank,
            cp_size,
            tail: values.choice("tail")?.unwrap_or(Tail::Pad),
            alignment: values.integer("alignment", 1..=super::MAX_SEQ_LEN)?,
            max_segments: parse_max_segments(&values, micro_batch_size)?,
            form: parse_form(&values, cp_size)?,
            placement: Placement::parse(&values)?,
            slots: values.integer("slots", 2..=MAX_SLOTS)?,
            ring_backing: values.choice("ring_backing")?.unwrap_or(Backing::Auto),
            timeout_s: values.positive("timeout_s")?,
        })
    }

    /// Checks what depends on the job's row length.
    pub fn check_against(&self, seq_len: u32) -> Result<()> {
        let rows = self.micro_batch_size;
        if u64::from(rows) * u64::from(seq_len) > i32::MAX as u64 {
            fail!(
                Settings,
                "a batch of {rows} x {seq_len} tokens is past the 2^31 that cu_seqlens can count: \
                 lower micro_batch_size"
            );
        }
        if let Some(alignment) = self.alignment
            && !seq_len.is_multiple_of(alignment)
        {
            fail!(
                Settings,
                "seq_len {seq_len} must be a multiple of alignment {alignment}, \
                 or a full row could not be aligned"
            );
        }
        let (name, unit) = self.alignment.map_or(("seq_len", seq_len), |a| ("alignment", a));
        if self.cp_size > 1 && !unit.is_multiple_of(2 * self.cp_size) {
            fail!(
                Settings,
                "{name} {unit} must be a multiple of 2 x cp_size = {}",
                2 * self.cp_size
            );
        }
        Ok(())
    }

    /// The batches that one rank gets of `rows` rows, which filler completes.
    pub fn batches_of(&self, rows: u64) -> u64 {
        rows.div_ceil((self.micro_batch_size * self.world_size).into())
    }

    /// The number of processes in the reader's run that each get a share of their own.
    pub fn ranks(&self) -> u64 {
        u64::from(self.world_size) * u64::from(self.cp_size)
    }

    /// The most batches that one rank can get in a step.
    pub fn max_micro_steps(&self) -> u32 {
        self.batches_of(self.step_sizes.in_full_rows(1).sizes().fold(1, u32::max).into()) as u32
    }

    /// `timeout_s`; a value too large to represent means none.
    pub fn timeout(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.timeout_s?).ok()
    }

    /// The settings with every default spelled out, but for `fields`, whose default depends on the job.
    pub fn to_settings(&self) -> Settings {
        let mut settings = values::to_settings(self);
        settings.retain(|name, _| name != "fields" || !self.form.has_default_fields);
        settings
    }
}

fn parse_step_sizes(values: &Values, micro_batch_size: u32, world_size: u32) -> Result<StepSizes> {
    let round = u64::from(micro_batch_size) * u64::from(world_size);
    if round > MAX_STEP_ROWS {
        fail!(Settings, "micro_batch_size x world_size is {round}; the limit is {MAX_STEP_ROWS}");
    }
    let ramp = values.get("global_batch_size").map(Ramp::parse).transpose()?;
    let uneven = ramp.iter().flat_map(Ramp::sizes).find(|rows| !rows.is_multiple_of(round as u32));
    match (ramp, values.integer("global_batch_tokens", 1..=MAX_STEP_TOKENS)?) {
        (Some(_), Some(_)) => {
            fail!(Settings, "give global_batch_size or global_batch_tokens, not both")
        }
        _ if let Some(rows) = uneven => fail!(
            Settings,
            "global_batch_size {rows} must be a multiple of micro_batch_size x world_size, \
             which is {micro_batch_size} x {world_size} = {round}"
        ),
        (None, Some(tokens)) => Ok(StepSizes::Tokens(tokens)),
        (ramp, None) => Ok(StepSizes::Rows(ramp.unwrap_or(Ramp::constant(round as u32)))),
    }
}

/// A rank is never guessed for a given size: two readers on rank 0 would train on the same rows.
fn parse_place(values: &Values, rank_name: &str, size_name: &str) -> Result<(u32, u32)> {
    let size: Option<u32> = values.integer(size_name, 1..=MAX_STEP_ROWS)?;
    match (values.integer(rank_name, 0..=MAX_STEP_ROWS)?, size) {
        (None | Some(0), None | Some(1)) => Ok((0, 1)),
        (Some(rank), Some(size)) if rank < size => Ok((rank, size)),
        (Some(rank), Some(size)) => {
            fail!(Settings, "{rank_name} {rank} must be below {size_name} {size}")
        }
        _ => fail!(Settings, "give {rank_name} and {size_name} together"),
    }
}

fn parse_max_segments(values: &Values, micro_batch_size: u32) -> Result<Option<u32>> {
    match values.integer("max_segments", 1..=MAX_SEGMENTS)? {
        Some(most) if most < micro_batch_size => fail!(
            Settings,
            "max_segments {most} must be at least micro_batch_size {micro_batch_size}: \
             it counts the segments of a whole batch, and every row has one or more"
        ),
        most => Ok(most),
    }
}

fn parse_fields(values: &Values, cp_size: u32) -> Result<Vec<Field>> {
    let Some(names) = values.get("fields") else {
        let labels = if cp_size > 1 { Field::ShiftLabels } else { Field::Labels };
        return Ok(vec![Field::InputIds, labels, Field::PositionIds, Field::CuSeqlens]);
    };
    let wrong = || wrong_value("fields", "a list of one or more field names", names);
    let mut fields = Vec::new();
    for name in one_or_many(names) {
        let field = choose("fields", name.as_str().ok_or_else(wrong)?)?;
        if !fields.contains(&field) {
            fields.push(field);
        }
    }
    if cp_size > 1 && fields.contains(&Field::Labels) {
        fail!(
            Settings,
            "fields: with cp_size, a model that shifts \"labels\" would cross the cuts between \
             chunks; ask for \"shift_labels\""
        );
    }
    if fields.is_empty() { Err(wrong()) } else { Ok(fields) }
}

/// With a token's id, the trainer would leave that token out of the loss wherever it is a target.
fn parse_ignore_index(values: &Values) -> Result<i32> {
    let Some(given) = values.get("ignore_index") else { return Ok(IGNORED_LABEL as i32) };
    let label = given.as_i64().and_then(|it| i32::try_from(it).ok()).filter(|&it| it < 0);
    let wanted = "a negative whole number of 32 bits, which no token has as its id";
    label.ok_or_else(|| wrong_value("ignore_index", wanted, given))
}

fn parse_form(values: &Values, cp_size: u32) -> Result<Form> {
    let form = Form {
        fields: parse_fields(values, cp_size)?,
        mask_dtype: match values.text("mask_dtype")? {
            None | Some("bool") => Dtype::Bool,
            Some("float32") => Dtype::Float32,
            Some("float16") => Dtype::Float16,
            Some("bfloat16") => Dtype::Bfloat16,
            Some(other) => {
                let wanted = r#""bool", "float32", "float16" or "bfloat16""#;
                return Err(wrong_value("mask_dtype", wanted, &other.into()));
            }
        },
        sliding_window: values.integer("sliding_window", 1..=i32::MAX as u64)?,
        ignore_index: parse_ignore_index(values)?,
        has_default_fields: values.get("fields").is_none(),
        of_job: JobFields::default(),
    };
    let has_mask = form.fields.iter().any(|field| field.is_mask());
    if has_mask && cp_size > 1 {
        fail!(Settings, "fields: a mask covers whole rows, so it cannot go with cp_size");
    }
    // Ignoring it would leave a model without the window that its user believes it has.
    if !has_mask && form.sliding_window.is_some() {
        fail!(
            Settings,
            "sliding_window shapes the masks alone: add \"dense_mask\" or \"block_mask\" to fields"
        );
    }
    Ok(form)
}

impl StepSizes {
    /// The step from which the size no longer changes.
    pub fn last_start(&self) -> u64 {
        match self {
            Self::Rows(ramp) => ramp.last_start(),
            Self::Tokens(_) => 0,
        }
    }

    /// The size of the step that has this number in a ramp.
    pub fn at(&self, ramp_step: u64) -> StepSize {
        match self {
            Self::Rows(ramp) => StepSize::Rows(ramp.at(ramp_step)),
            Self::Tokens(tokens) => StepSize::Tokens(*tokens),
        }
    }

    /// The rows of the steps, if all rows are full.
    pub fn in_full_rows(&self, seq_len: u32) -> Ramp {
        match self {
            Self::Rows(ramp) => ramp.clone(),
            Self::Tokens(tokens) => Ramp::constant(tokens.div_ceil(seq_len)),
        }
    }
}

impl ReaderSettings {
    /// Whether it is the one reader of a run that passes on what all would hear.
    pub fn is_first_rank(&self) -> bool {
        (self.rank, self.cp_rank) == (0, 0)
    }
}
