//! The arrays that a batch can hold.

use serde::{Deserialize, Serialize};

use crate::error::{Result, fail};

/// The most names in `carry`.
pub const MOST_CARRIED: usize = 8;

/// The label that PyTorch's cross-entropy leaves out.
pub const IGNORED_LABEL: i64 = -100;

/// What a reader can ask for; docs/batches.md defines the values. The order is the kernels'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Field {
    InputIds,
    Labels,
    PositionIds,
    CuSeqlens,
    ShiftLabels,
    LossMask,
    AttentionMask,
    SegmentIds,
    SourceIds,
    Pairs,
    BlockMask,
    /// This and the next are the columns: eight bytes for each segment, which are only copied.
    DocumentIds = Self::BlockMask as isize + BLOCK_TABLES.len() as isize,
    /// An array for each name in the job's `carry`. No reader names it.
    #[serde(skip)]
    Carried,
    DenseMask = Self::Carried as isize + MOST_CARRIED as isize,
}

/// The arrays of `block_mask`, named as FlexAttention names them. In an array's number, bit 0 means
/// indices and not counts, bit 1 full blocks and not partial ones, and bit 2 the backward pass.
pub const BLOCK_TABLES: [&str; 8] = [
    "block_mask.kv_num_blocks",
    "block_mask.kv_indices",
    "block_mask.full_kv_num_blocks",
    "block_mask.full_kv_indices",
    "block_mask.q_num_blocks",
    "block_mask.q_indices",
    "block_mask.full_q_num_blocks",
    "block_mask.full_q_indices",
];

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Dtype {
    Int32,
    Int64,
    Float32,
    Float64,
    Bool,
    Float16,
    Bfloat16,
}

/// What a job needs in the batches of every reader.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobFields {
    pub carry: Vec<String>,
    /// Whether its settings weigh the targets.
    pub is_weighted: bool,
    /// Whether its objective is masked: no label is shifted, and a query sees both sides.
    pub is_masked: bool,
    pub has_pairs: bool,
}

/// The settings that decide a batch's arrays.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Form {
    pub fields: Vec<Field>,
    pub mask_dtype: Dtype,
    /// The most keys that a query sees, itself included.
    pub sliding_window: Option<u32>,
    /// The label of a token without loss. It is negative, so that it is no token's id.
    pub ignore_index: i32,
    /// Whether `fields` was left out, so that the job may add to them.
    #[serde(skip)]
    pub has_default_fields: bool,
    /// It is empty until [`Self::fit`] has been called.
    #[serde(skip)]
    pub of_job: JobFields,
}

impl Form {
    /// These fields, with the other settings' defaults.
    pub fn of(fields: &[Field]) -> Self {
        Self {
            fields: fields.to_vec(),
            mask_dtype: Dtype::Bool,
            sliding_window: None,
            ignore_index: IGNORED_LABEL as i32,
            has_default_fields: false,
            of_job: JobFields::default(),
        }
    }

    /// Adds what the job needs. A reader that attaches learns of that only from the daemon, so each
    /// end calls this.
    pub fn fit(&mut self, of_job: &JobFields) -> Result<()> {
        if of_job.is_weighted && !self.has(Field::LossMask) {
            if !self.has_default_fields {
                fail!(
                    Settings,
                    "loss_weight and loss_per act through \"loss_mask\" alone: add it to fields, \
                     and multiply each token's loss by it"
                );
            }
            self.fields.push(Field::LossMask);
        }
        match (of_job.has_pairs, self.has(Field::Pairs)) {
            (true, false) => self.fields.push(Field::Pairs),
            (false, true) => fail!(Settings, "the field \"pairs\" needs objective \"pairs\""),
            _ => {}
        }
        self.of_job = of_job.clone();
        Ok(())
    }

    /// Whether `field` is among its fields.
    pub fn has(&self, field: Field) -> bool {
        self.fields.contains(&field)
    }

    /// How many columns there are up to the last that is among its arrays.
    pub(crate) fn columns(&self) -> usize {
        match self.of_job.carry.len() {
            0 => usize::from(self.has(Field::DocumentIds)),
            carried => 1 + carried,
        }
    }

    /// The most keys that a query sees on a side, itself included.
    pub fn window(&self) -> u32 {
        // To both sides, the setting leaves out the query itself, as transformers does.
        self.sliding_window.map_or(u32::MAX, |keys| keys + u32::from(self.of_job.is_masked))
    }
}

impl Field {
    /// Every field that a reader can name.
    pub const ALL: [Self; 13] = [
        Self::InputIds,
        Self::Labels,
        Self::PositionIds,
        Self::CuSeqlens,
        Self::ShiftLabels,
        Self::LossMask,
        Self::AttentionMask,
        Self::SegmentIds,
        Self::SourceIds,
        Self::DocumentIds,
        Self::Pairs,
        Self::BlockMask,
        Self::DenseMask,
    ];

    /// The field's public name.
    pub fn name(self) -> &'static str {
        match self {
            Self::InputIds => "input_ids",
            Self::Labels => "labels",
            Self::PositionIds => "position_ids",
            Self::CuSeqlens => "cu_seqlens",
            Self::ShiftLabels => "shift_labels",
            Self::LossMask => "loss_mask",
            Self::AttentionMask => "attention_mask",
            Self::SegmentIds => "segment_ids",
            Self::SourceIds => "source_ids",
            Self::DocumentIds => "document_ids",
            Self::Pairs => "pairs",
            Self::Carried => "carry",
            Self::BlockMask => "block_mask",
            Self::DenseMask => "dense_mask",
        }
    }

    pub(crate) fn is_mask(self) -> bool {
        matches!(self, Self::BlockMask | Self::DenseMask)
    }
}

impl Dtype {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Int32 | Self::Float32 => 4,
            Self::Int64 | Self::Float64 => 8,
        }
    }

    /// A dense mask's elements where a key is seen and where it is hidden, repeated to fill a word:
    /// true and false, or 0 and the type's lowest finite value.
    pub(crate) fn mask_words(self) -> [u32; 2] {
        match self {
            Self::Bool => [0x0101_0101, 0],
            Self::Float16 => [0, 0xfbff_fbff],
            Self::Bfloat16 => [0, 0xff7f_ff7f],
            Self::Float32 => [0, f32::MIN.to_bits()],
            Self::Int32 | Self::Int64 | Self::Float64 => unreachable!("mask_dtype is checked"),
        }
    }
}
