//! An open dataset that reads its items on demand: GPT-1's windows, or the streaming chunks.

use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use super::documents::job_in_file_order;
use super::gpt1::windows::Windows;
use super::lazy::LazyFiles;
use super::reply::CompatReply;
use super::streaming::{Chunks, ChunksDescription};
use crate::blocks::Source;
use crate::error::Result;
use crate::job::Settings;
use crate::sync::Waiter;
use crate::text::digest;

/// All that is needed to open a dataset, in this process or another.
#[derive(Deserialize)]
pub struct DatasetDescription {
    path: String,
    items: ItemsDescription,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ItemsDescription {
    Windows(Windows),
    Chunks(ChunksDescription),
}

pub struct Dataset {
    pub files: LazyFiles,
    pub items: Items,
}

pub enum Items {
    Windows(Windows),
    Chunks(Box<Chunks>),
}

impl Dataset {
    pub fn open(DatasetDescription { path, items }: DatasetDescription) -> Result<Self> {
        let (source, items) = match items {
            ItemsDescription::Windows(windows) => {
                let settings = Settings::from_iter([("data".into(), path.into())]);
                let job = job_in_file_order(settings, "ids", Path::new("/"))?;
                (Source::of_job(&job)?, Items::Windows(windows))
            }
            ItemsDescription::Chunks(description) => {
                let chunks = Chunks::open(path, description)?;
                (Source::of_job(&chunks.job)?, Items::Chunks(Box::new(chunks)))
            }
        };
        Ok(Self { files: LazyFiles::new(source)?, items })
    }

    /// Reads every record. Gives the stamp, the number of items, the counts and the index.
    pub fn index(&self, waiter: &dyn Waiter) -> Result<CompatReply> {
        let (index, stats) = match &self.items {
            Items::Windows(it) => it.index(&self.files, waiter).map(|it| (it.0, json!(it.1)))?,
            Items::Chunks(it) => it.index(waiter).map(|it| (it.0, json!(it.1)))?,
        };
        let value = json!({"stamp": self.stamp(), "count": index.item_count, "stats": stats});
        Ok(index.add_to(CompatReply::of(value)))
    }

    /// A digest that changes when the dataset's files or its tokenizer do.
    pub fn stamp(&self) -> String {
        match &self.items {
            Items::Windows(_) => self.files.stamp(),
            Items::Chunks(chunks) => digest([&self.files.stamp(), chunks.tokenizer.digest()]),
        }
    }
}
