//! The numbers that shape rows and fingerprints.
//!
//! Saved states depend on every one of them, so none may change within a stream version.
//! docs/internals/stream.md and docs/internals/files.md specify their use, and the tests pin them.

// Telling what a file holds.

/// A file's format is told from this many of its first bytes.
pub const HEAD_BYTES: u64 = 4 << 10;

/// A file's first line is followed for this many bytes to see which line ending it has.
pub const LINE_BYTES: u64 = 1 << 20;

/// This much white space may stand before the bytes that tell a file's format.
pub const MAX_BLANK_BYTES: u64 = 16 << 20;

/// Whether a file starts with a conversation is told from at most this many of its records.
pub const RECORDS_SEARCHED: usize = 1000;

// Blocks, runs and records.

/// A block of text holds the records that start within this many bytes.
pub const BLOCK_BYTES: u64 = 256 << 10;

/// A block of a Megatron file holds this many documents.
pub const DOCUMENTS_A_BLOCK: u64 = 1024;

/// A Parquet row adds this much to its block's size beside its values, so empty rows fill one too.
pub const ROW_BYTES: usize = 16;

/// A token id in Parquet adds this much to the size of its record, its block and its row group.
pub const ID_BYTES: usize = 8;

/// A compressed file is taken to hold this many times its size in text, which sets its pace.
pub const USUAL_COMPRESSION: u64 = 4;

/// A source interleaves at most this many runs. Each run needs a decoder's memory.
pub const MAX_WIDTH: usize = 8;

/// A job's sources share this many interleaved runs evenly, with at least one run each.
pub const MAX_TOTAL_WIDTH: usize = 128;

/// A record that is longer than this, decompressed and as UTF-8, is a bad record.
pub const MAX_RECORD_BYTES: usize = 256 << 20;

/// A row of CSV with more delimiters than this is too long.
pub const MAX_ROW_DELIMITERS: usize = 16_000_000;

/// The search for the end of a broken JSON record tells `[` from `{` down to this depth.
pub const MAX_TRACKED_DEPTH: usize = 1 << 10;

/// An Arrow batch that is larger than this, stored or decompressed, is damage. Likewise a header.
pub const MAX_ARROW_BATCH_BYTES: u64 = 4 << 30;
pub const MAX_ARROW_HEADER_BYTES: u64 = 64 << 20;

// Shards, from stream version 2 on.

/// The default of `shuffle_files`.
pub const SHUFFLE_FILES: u64 = 64;

/// A source's start opens up to this many evenly spaced files, and as many with names unlike the rest.
pub const SAMPLED_FILES: usize = 32;

/// A slice has about this many stored bytes: as many as give each lane `SLICES_A_LANE`, within these
/// bounds.
pub const LEAST_SLICE_BYTES: u64 = 128;
pub const MOST_SLICE_BYTES: u64 = 32 << 10;
pub const SLICES_A_LANE: u64 = 64;

/// A slice that decodes to more than this is delivered in parts.
pub const PART_BYTES: u64 = 512 << 10;

/// A lane's turns are set back by a random part of one turn, in steps of one over this.
pub const LAG_STEPS: u64 = 1 << 16;

/// The row groups of a strand are shuffled if it has this many stored bytes. A smaller one keeps its
/// order, so that its many passes share their blocks.
pub const SHUFFLED_STRAND_BYTES: u64 = 64 << 10;

/// Short epoch e goes back to the start of a strand if that is less than 1 / (e × this) of its lane.
pub const ROUNDING_DIVISOR: u64 = 4;

// Chat templates and recipes. A record whose rendering passes a limit is a bad record.

/// One rendering's budget. A unit pays for one instruction or 64 bytes, so it bounds time and memory.
pub const TEMPLATE_FUEL: u64 = 8 << 20;

/// A rendering may have `TEMPLATE_FIXED_BYTES` more than `TEMPLATE_GROWTH` times its record's bytes.
pub const TEMPLATE_FIXED_BYTES: usize = 1 << 20;
pub const TEMPLATE_GROWTH: usize = 16;

/// A template's `tojson` refuses values that are nested deeper than this.
pub const MAX_JSON_DEPTH: usize = 128;

/// A template's `tojson` indents by at most this many spaces a level.
pub const MAX_JSON_INDENT: usize = 64;

// Windows and mixtures.

/// The default of `shuffle_tokens` is this many tokens, or `SHUFFLE_ROWS` rows if that is more.
pub const SHUFFLE_TOKENS: u64 = 1 << 24;
pub const SHUFFLE_ROWS: u64 = 256;

/// A window also ends at this many documents, or at one for every `TOKENS_A_DOCUMENT` of
/// `shuffle_tokens` if that is more, so that tiny documents cannot make its tables outgrow its tokens.
pub const DOCUMENT_LIMIT: u64 = 1 << 20;
pub const TOKENS_A_DOCUMENT: u64 = 16;

/// A section of a window has at least this many rows' tokens, and at least one `SECTIONS_A_PASS`th of
/// the tokens over which the source that ends it makes a pass.
pub const SECTION_ROWS: u64 = 8;
pub const SECTIONS_A_PASS: u64 = 16;

/// A mixture's weights are rounded to whole numbers that add up to about this.
pub const WEIGHT_SCALE: f64 = (1u64 << 32) as f64;

/// After a change of weights, a window ends once this many tokens have been drawn, so that they have
/// the new shares however large windows are.
pub const SETTLING_TOKENS: u64 = 1_000_000;

/// After a start, a document waits for its source's share to be due if it has more than
/// `SHORT_DOCUMENT_TOKENS`, and more than one `LEAD_DIVISOR`th of what its source is to give.
pub const SHORT_DOCUMENT_TOKENS: u64 = 512;
pub const LEAD_DIVISOR: u64 = 8;

// Transforms.

/// The default of `fim_spm_rate`.
pub const FIM_SPM_RATE: f64 = 0.5;

/// A piece of a long document leaves room for this many tokens, which cuts inside words may add.
pub const FIM_SPARE_TOKENS: usize = 4;

/// The default of `mask_rate`.
pub const MASK_RATE: f64 = 0.15;

/// Of ten chosen tokens, these many become the mask token, and these many a random one. The rest stay.
pub const MASKED_TENTHS: u64 = 8;
pub const RANDOM_TENTHS: u64 = 1;

// Random numbers.

/// SplitMix64 adds this to its state for each number.
pub const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output function shifts by these amounts, and multiplies by these between the shifts.
pub const SCRAMBLE_SHIFTS: [u32; 3] = [30, 27, 31];
pub const SCRAMBLE_FACTORS: [u64; 2] = [0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb];

/// What a generator is for. The purpose's number goes into the generator's seed.
#[derive(Clone, Copy)]
pub enum Purpose {
    Blocks = 1,
    Documents = 2,
    Rows = 3,
    Crops = 4,
    Runs = 5,
    StoredDocuments = 6,
    Lanes = 7,
    RowGroups = 8,
    Waits = 9,
    Keep = 10,
    Transformed = 11,
    FimCuts = 12,
    MaskChoices = 13,
    MaskFates = 14,
}

/// A permutation's Feistel network has this many rounds.
pub const ROUNDS: usize = 8;

/// The network's halves have at least this many bits. Narrower ones reach the orders unevenly.
pub const MIN_HALF_BITS: u32 = 4;

// Fingerprints.

/// A digest is this many of the first bytes of a SHA-256.
pub const DIGEST_BYTES: usize = 16;

/// A source's content is told by about this many samples of this many bytes, and by two of each file
/// that is sampled.
pub const CONTENT_SAMPLES: u64 = 64;
pub const CONTENT_SAMPLE_BYTES: u64 = 1 << 10;

/// Beside the files that a start opens, up to this many files of several blocks are sampled.
pub const CONTENT_FILES: usize = 256;
