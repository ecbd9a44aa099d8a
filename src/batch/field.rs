//! The arrays that a batch can hold.

use serde::{Deserialize, Serialize};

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
    DocumentIds,
    BlockMask,
    DenseMask,
}

/// The fields that have eight bytes for each segment, which are only copied. Padding has zeros. They
/// follow each other in [`Field`].
pub const SEGMENT_COLUMNS: [Field; 1] = [Field::DocumentIds];

/// A segment's value in each of the [`SEGMENT_COLUMNS`].
pub type SegmentValues = [u64; SEGMENT_COLUMNS.len()];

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
    Bool,
    Float16,
    Bfloat16,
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
}

impl Form {
    /// These fields, with the other settings' defaults.
    pub fn of(fields: &[Field]) -> Self {
        Self {
            fields: fields.to_vec(),
            mask_dtype: Dtype::Bool,
            sliding_window: None,
            ignore_index: IGNORED_LABEL as i32,
        }
    }

    /// Whether `field` is among its fields.
    pub fn has(&self, field: Field) -> bool {
        self.fields.contains(&field)
    }

    /// How many of the [`SEGMENT_COLUMNS`] there are up to the last that is among its fields.
    pub(crate) fn columns(&self) -> usize {
        self.fields.iter().filter_map(|field| Some(field.column()? + 1)).max().unwrap_or(0)
    }

    /// Returns `sliding_window`, or else a window so wide that it hides nothing.
    pub fn window(&self) -> u32 {
        self.sliding_window.unwrap_or(u32::MAX)
    }
}

impl Field {
    /// Every field.
    pub const ALL: [Self; 12] = [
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
            Self::BlockMask => "block_mask",
            Self::DenseMask => "dense_mask",
        }
    }

    /// Its index among the [`SEGMENT_COLUMNS`].
    pub(crate) fn column(self) -> Option<usize> {
        SEGMENT_COLUMNS.iter().position(|&column| column == self)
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
            Self::Int64 => 8,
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
            Self::Int32 | Self::Int64 => unreachable!("mask_dtype is checked"),
        }
    }
}
