//! Settings and their validation.
//!
//! Python keywords, the C API's JSON, job files and flags all become one [`Settings`] map, which
//! is checked here and nowhere else.

mod cache;
mod carried;
mod checked;
mod combinations;
mod data;
mod fim;
mod ignored;
mod known;
mod launcher;
mod limits;
mod names;
mod objective;
mod overrides;
mod parse;
mod paths;
mod placement;
mod ramp;
mod reader;
mod recipe;
mod steering;
mod tokenizer;
pub mod url;
mod values;
mod version;
mod weight;

pub use carried::{LossPer, LossWeight, MAX_LOSS_WEIGHT};
pub use checked::{Job, MAX_SEQ_LEN, MAX_SHUFFLE_FILES, OnError, Packing};
pub use data::{DataEntry, ExampleKeys, Format, TEXT_KEY};
pub use fim::{FIM_OF_JOB, FimSettings, FimTokens, TokenSetting};
pub use ignored::IgnoredFields;
pub use known::{JOB_SETTINGS, Setting, SettingKind};
pub use launcher::Place;
pub use limits::Limits;
pub use objective::Objective;
pub use overrides::put_over;
pub use parse::{anchor_paths, split};
pub use paths::working_folder;
pub use placement::{DeviceSetting, ExpandOn, Placement};
pub use ramp::Ramp;
pub use reader::{Backing, ReaderSettings, StepSize, StepSizes, Tail};
pub use recipe::{
    ALL_SPLITS, BY_CONTENT, HoldoutBy, HoldoutSetting, Overflow, RecipeSettings, TRAIN_SPLIT,
    TemplateSetting, TrainOn, VALIDATION_SPLIT, View,
};
pub use steering::{ExcludeList, ExcludeSetting, ROUNDED_ID};
pub use tokenizer::{BUILTIN_TOKENIZER, InlineTokenizer, TokenChoice, is_template_text};
pub use values::Settings;
pub use version::StreamVersion;
pub use weight::Weight;
