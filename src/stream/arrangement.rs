//! A window's rows, from nothing but its documents' lengths.

use super::document::{Document, Documents, Omitted, WindowPieces};
use super::sections::Sections;
use crate::error::Result;
use crate::frozen::{DOCUMENT_LIMIT, TOKENS_A_DOCUMENT};
use crate::job::{Job, Packing};
use crate::ledger::Ledger;
use crate::order::{Purpose, Rng};
use crate::pack::{Concat, Rows, Segment};
use crate::state::{WindowStart, outside_the_data};

pub struct Arrangement {
    /// The documents that the rows' segments refer to.
    pub documents: Vec<Document>,
    pub pieces: WindowPieces,
    pub rows: Rows,
    pub ledger: Ledger,
    pub ends_epoch: bool,
    /// Tokens of the next window's first document that this one has taken.
    pub carried: u32,
}

impl Arrangement {
    pub fn make(job: &Job, start: &WindowStart, draw: &mut impl Documents) -> Result<Self> {
        if start.carried > 0 && job.packing != Packing::Concat {
            return Err(outside_the_data());
        }
        let rng = |purpose| Rng::new(job.seed, purpose, &[start.epoch, start.index]);
        let (documents, ledger) = (Vec::new(), Ledger::default());
        let mut arranger = Arranger { job, draw, documents, ledger, ends_epoch: false, carried: 0 };
        arranger.gather()?;
        if job.shuffle {
            // A document that the last window began stays first, where a row starts.
            let fixed = usize::from(start.carried > 0).min(arranger.documents.len());
            rng(Purpose::Documents).shuffle(&mut arranger.documents[fixed..]);
        }
        let sections = arranger.sections();
        let pieces = arranger.draw.transform(&arranger.documents)?;
        let mut rows = match job.packing {
            Packing::BestFit => sections.best_fit(&arranger.segments(&pieces), job.seq_len),
            Packing::Pad => Rows::one_each(arranger.segments(&pieces)),
            Packing::Crop => Rows::one_each(arranger.crops(rng(Purpose::Crops))),
            Packing::Concat => arranger.concatenate(start.carried)?,
        };
        if job.shuffle {
            rows.reorder(|rows| rng(Purpose::Rows).shuffle(rows));
        }
        sections.put_in_order(&mut rows);
        arranger.count_cuts(&rows, &pieces);
        arranger.count_pieces(&pieces);
        if start.follows_replan() {
            rows.shift(|document| arranger.documents[document as usize].start);
        }
        let Arranger { documents, ledger, ends_epoch, carried, .. } = arranger;
        Ok(Self { documents, pieces, rows, ledger, ends_epoch, carried })
    }
}

struct Arranger<'a, D> {
    job: &'a Job,
    draw: &'a mut D,
    /// The documents that have tokens to deliver.
    documents: Vec<Document>,
    ledger: Ledger,
    ends_epoch: bool,
    /// Tokens of the next window's first document that this one has taken.
    carried: u32,
}

impl<D: Documents> Arranger<'_, D> {
    fn gather(&mut self) -> Result<()> {
        let max_documents = DOCUMENT_LIMIT.max(self.job.shuffle_tokens / TOKENS_A_DOCUMENT);
        while self.ledger.tokens < self.job.shuffle_tokens
            && self.ledger.documents < max_documents
            && !self.draw.ends_window()
        {
            let Some(document) = self.peek()? else { break };
            self.consume(document);
        }
        Ok(())
    }

    fn peek(&mut self) -> Result<Option<Document>> {
        let document = self.draw.peek()?;
        self.ends_epoch = document.is_none();
        Ok(document)
    }

    /// Moves past the peeked document, and enters it in the ledger.
    fn consume(&mut self, document: Document) {
        let (len, kept) = (u64::from(document.len), document.kept(self.job));
        let ledger = &mut self.ledger;
        ledger.documents += 1;
        ledger.tokens += len;
        if u64::from(kept) < len {
            let (documents, tokens) = match self.job.packing {
                _ if document.omitted == Some(Omitted::Excluded) => {
                    (&mut ledger.excluded_documents, &mut ledger.excluded_tokens)
                }
                _ if document.omitted == Some(Omitted::Unkept) => {
                    (&mut ledger.unkept_documents, &mut ledger.unkept_tokens)
                }
                _ if kept == 0 => (&mut ledger.dropped_documents, &mut ledger.dropped_tokens),
                Packing::Crop => (&mut ledger.cropped_documents, &mut ledger.cropped_tokens),
                _ => (&mut ledger.truncated_documents, &mut ledger.truncated_tokens),
            };
            *documents += 1;
            *tokens += len - u64::from(kept);
        }
        self.draw.advance(kept);
        if kept > 0 {
            self.documents.push(document);
        }
    }

    fn sections(&mut self) -> Sections {
        let has_sections = self.job.is_mixture() || self.job.has_limits();
        if !(has_sections && self.job.version().keeps_passes_apart()) {
            return Sections::default();
        }
        Sections::cut(
            &mut self.documents,
            self.draw.origins(),
            |it| it.kept(self.job),
            self.job.seq_len,
        )
    }

    /// The documents, in pieces that each fit a row.
    fn segments(&self, pieces: &WindowPieces) -> Vec<Segment> {
        let mut segments = Vec::with_capacity(self.documents.len());
        for (at, document) in (0..).zip(&self.documents) {
            match pieces.of_document(at) {
                [] => segments.extend(
                    Segment::new(at, 0, document.kept(self.job))
                        .split(self.job.seq_len, self.job.overlap),
                ),
                own => segments.extend(
                    own.iter().map(|it| Segment::new(at, it.covers.start - document.start, it.len)),
                ),
            }
        }
        segments
    }

    fn crops(&self, mut rng: Rng) -> Vec<Segment> {
        let crop = |(index, document): (u32, &Document)| {
            let kept = document.kept(self.job);
            let starts = u64::from(document.len - kept) + 1;
            Segment::new(index, rng.below(starts) as u32, kept)
        };
        (0..).zip(&self.documents).map(crop).collect()
    }

    /// The documents end to end. Those that follow in source order complete the last row, so that
    /// only an epoch's last row is padded.
    fn concatenate(&mut self, already_taken: u32) -> Result<Rows> {
        if already_taken > 0
            && self.documents.first().is_none_or(|d| d.kept(self.job) <= already_taken)
        {
            return Err(outside_the_data());
        }
        let mut concat = Concat::new(self.job.seq_len, self.job.overlap);
        for (index, document) in (0..).zip(&self.documents) {
            concat.push(index, if index == 0 { already_taken } else { 0 }, document.kept(self.job));
        }
        while concat.room() > 0
            && let Some(document) = self.peek()?
        {
            let (kept, room) = (document.kept(self.job), concat.room());
            concat.push(self.documents.len() as u32, 0, kept.min(room));
            if kept <= room {
                self.consume(document);
            } else {
                self.carried = room;
                self.documents.push(document);
            }
        }
        Ok(concat.finish())
    }

    fn count_pieces(&mut self, WindowPieces(all): &WindowPieces) {
        let (job, ledger) = (self.job, &mut self.ledger);
        for (document, own) in self.documents.iter().zip(all) {
            ledger.transformed_documents += u64::from(!own.is_empty());
            ledger.split_documents += u64::from(own.len() > 1);
            for piece in own {
                ledger.added_tokens += u64::from(piece.added());
                ledger.truncated_tokens += u64::from(piece.lost);
                ledger.truncated_documents +=
                    u64::from(piece.lost > 0 && document.kept(job) == document.len);
            }
        }
    }

    fn count_cuts(&mut self, rows: &Rows, pieces: &WindowPieces) {
        let is_plain = |segment: &&Segment| pieces.of_document(segment.document).is_empty();
        for segment in rows.segments().iter().filter(is_plain) {
            let is_first = segment.start == 0 && segment.repeated == 0;
            // Looking a document up waits for memory, and only `concat` cuts short of a whole row.
            let may_be_cut = segment.len == self.job.seq_len || self.job.packing == Packing::Concat;
            let kept = || self.documents[segment.document as usize].kept(self.job);
            self.ledger.split_documents +=
                u64::from(may_be_cut && is_first && segment.len < kept());
            self.ledger.repeated_tokens += u64::from(segment.repeated);
        }
    }
}
