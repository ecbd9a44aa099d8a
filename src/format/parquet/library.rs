//! The border to the Parquet library: its access to a file.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length, SerializedPageReader};

use crate::error::Result;
use crate::format::guard::Fault;
use crate::storage::{Object, Prefetcher, Sequential};
use crate::sync::Unpoisoned;

pub fn too_few_rows() -> Fault {
    Fault::Damage("the column has fewer rows than the footer says".into())
}

/// A file as the library reads it: with our checks, and without a descriptor held open.
#[derive(Clone)]
pub struct Pages {
    pub file: Arc<Object>,
    largest_read: Arc<AtomicU64>,
    met_empty: Arc<AtomicBool>,
    /// The column chunks of a remote file that are being read.
    fetching: Arc<Mutex<Vec<ColumnChunk>>>,
}

struct ColumnChunk {
    range: Range<u64>,
    ahead: Prefetcher,
}

impl Pages {
    pub fn new(file: &Arc<Object>) -> Self {
        Self {
            file: file.clone(),
            largest_read: Arc::default(),
            met_empty: Arc::default(),
            fetching: Arc::default(),
        }
    }

    /// Starts to fetch these column chunks, unless fetching has begun or the file is local. The
    /// first `sure` bytes of each are certain to be read.
    pub fn fetch(&self, chunks: impl Iterator<Item = Range<u64>>, sure: u64) {
        let mut fetching = self.fetching.lock().unpoisoned();
        if fetching.is_empty() {
            fetching.extend(chunks.filter_map(|range| {
                Some(ColumnChunk {
                    ahead: Prefetcher::start(&self.file, range.clone(), sure)?,
                    range,
                })
            }));
        }
    }

    /// Tells the read-ahead of a read at `start`, and returns where its column chunk ends.
    fn advance(&self, start: u64) -> u64 {
        let mut fetching = self.fetching.lock().unpoisoned();
        let chunk = fetching.iter_mut().find(|chunk| chunk.range.contains(&start));
        chunk.map_or(self.file.size(), |chunk| {
            chunk.ahead.advance(start);
            chunk.range.end
        })
    }

    /// The pages of one column of a row group with this many `rows`.
    pub fn of_column(
        &self,
        chunk: &ColumnChunkMetaData,
        rows: usize,
    ) -> Result<Box<dyn PageReader>, ParquetError> {
        let pages = SerializedPageReader::new(Arc::new(self.clone()), chunk, rows, None)?;
        Ok(Box::new(FullPages(pages, self.met_empty.clone())))
    }

    /// Whether a page without values has been skipped. Release 0.1 lost all rows from there on.
    pub fn met_empty(&self) -> bool {
        self.met_empty.load(Relaxed)
    }

    /// The stored size of the largest page so far.
    pub fn largest_read(&self) -> u64 {
        self.largest_read.load(Relaxed)
    }
}

impl Length for Pages {
    fn len(&self) -> u64 {
        self.file.size()
    }
}

impl ChunkReader for Pages {
    type T = Sequential;

    fn get_read(&self, start: u64) -> Result<Sequential, ParquetError> {
        Ok(Sequential::within(self.file.clone(), start..self.advance(start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if start.saturating_add(length as u64) > self.file.size() {
            return Err(ParquetError::EOF("a page ends outside the file".into()));
        }
        self.largest_read.fetch_max(length as u64, Relaxed);
        self.advance(start);
        // A page may be larger than what is read ahead, and should still be fetched in parallel.
        let _page = self.file.prefetch(start..start + length as u64);
        let mut bytes = vec![0; length];
        let read = self.file.read_at(&mut bytes, start);
        read.map_err(|failure| ParquetError::External(Box::new(failure)))?;
        Ok(bytes.into())
    }
}

/// Skips pages without values. pyarrow writes such pages, and the library takes one for its
/// column's end.
struct FullPages(SerializedPageReader<Pages>, Arc<AtomicBool>);

impl PageReader for FullPages {
    fn get_next_page(&mut self) -> Result<Option<Page>, ParquetError> {
        self.peek_next_page()?;
        self.0.get_next_page()
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>, ParquetError> {
        loop {
            match self.0.peek_next_page()? {
                Some(page) if page.num_levels == Some(0) => {
                    self.1.store(true, Relaxed);
                    self.0.skip_next_page()?;
                }
                page => return Ok(page),
            }
        }
    }

    fn skip_next_page(&mut self) -> Result<(), ParquetError> {
        self.peek_next_page()?;
        self.0.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool, ParquetError> {
        self.peek_next_page()?;
        self.0.at_record_boundary()
    }
}

impl Iterator for FullPages {
    type Item = Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
