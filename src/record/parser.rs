//! One record's bytes, through its recipe, to its content.

use super::error::{RecordError, not_utf8};
use super::example::Example;
use super::floats;
use super::forms::{self, CleanExample};
use super::ids::{Columns, IdRanges};
use super::json::{self, ParsedJson};
use super::recipe::{Holdout, RawFields, RecordTemplate, Rendered};
use super::revision::{Revision, Revisions};
use super::rules::{Rules, Syntax};
use super::{Content, LeftOut, Record, to_strict_json};
use crate::text::BYTE_ORDER_MARK;

/// Stands for a lone surrogate of UTF-16 until the record is parsed. No UTF-8 has these bytes.
pub const LONE_SURROGATE: [u8; 3] = [0xff; 3];

/// The buffers that records are parsed into.
#[derive(Default)]
pub struct Parser {
    read: RecordBuffers,
    /// The output of a template, whose input still lies in `read`.
    made: RecordBuffers,
    repaired_bytes: Vec<u8>,
}

#[derive(Default)]
struct RecordBuffers {
    text: String,
    columns: Columns,
    marks: IdRanges,
    example: Option<Example>,
}

impl Parser {
    /// A record that a table gave as lists of numbers.
    pub fn accept_ids(
        &mut self,
        columns: &Columns,
        rules: Rules,
    ) -> Result<Record<'_>, RecordError> {
        self.read.columns.clone_from(columns);
        let record = self.read.columns.record(&mut self.read.marks)?;
        self.made.follow_recipe(record, rules)
    }

    pub fn parse<'a>(
        &'a mut self,
        mut bytes: &'a [u8],
        rules: Rules,
    ) -> Result<Record<'a>, RecordError> {
        let Self { read, made, repaired_bytes } = self;
        if rules.syntax != Syntax::Value {
            // A byte-order mark may start any record, because files get joined with `cat`.
            while let Some(rest) = bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()) {
                bytes = rest;
            }
            if rules.syntax != Syntax::Whole && bytes.trim_ascii_start().is_empty() {
                return Ok(Content::Blank.into());
            }
        }
        let repaired = rules.was_utf16 && bytes.contains(&LONE_SURROGATE[0]);
        if repaired {
            bytes = replace_lone_surrogates(bytes, repaired_bytes);
        }
        let text = match rules.syntax {
            Syntax::JsonLines | Syntax::JsonArray | Syntax::JsonValues | Syntax::Cells => {
                let json = utf8(bytes)?;
                return with_all_fields(&fields_of(json, rules), rules, || {
                    read.parse_json(json, repaired, rules)
                });
            }
            Syntax::IdLines => {
                read.columns.read_line(bytes)?;
                let record = read.columns.record(&mut read.marks)?;
                return made.follow_recipe(record, rules);
            }
            Syntax::Value | Syntax::Flat => utf8(bytes)?,
            Syntax::Lines => utf8(bytes)?.trim_end_matches('\r'),
            Syntax::Paragraphs => without_last_break(tidy(utf8(bytes)?, &mut read.text)),
            Syntax::Whole => tidy(utf8(bytes)?, &mut read.text),
        };
        let record = made.follow_recipe(Content::Text(text).into(), rules)?;
        Ok(Record { repaired, ..record })
    }
}

impl RecordBuffers {
    fn parse_json(
        &mut self,
        json: &str,
        repaired: bool,
        rules: Rules,
    ) -> Result<Record<'_>, RecordError> {
        if let Some(template) = rules.steps.template {
            let repaired = repaired || (json.contains("\\u") && to_strict_json(json).1);
            return Ok(Record {
                repaired,
                ..self.render(template, &fields_of(json, rules), rules)?
            });
        }
        let record = match json::parse(json, rules, &mut self.text, &mut self.columns)? {
            ParsedJson::Ids(mut revisions) => {
                let record = self.columns.record(&mut self.marks).map_err(|it| it.by(revisions))?;
                revisions |= record.revisions;
                Record { repaired, revisions, ..record }
            }
            ParsedJson::Example(found, had_surrogates) => {
                Record { repaired: repaired || had_surrogates, ..self.keep_example(found, rules) }
            }
            ParsedJson::Text { had_surrogates } => Record {
                repaired: (repaired || had_surrogates)
                    && self.text.contains(char::REPLACEMENT_CHARACTER),
                ..Content::Text(&self.text).into()
            },
        };
        Ok(held_out(record, rules))
    }

    /// Applies the recipe to a record that is a text or ids alone, which the recipe sees as its
    /// one field.
    fn follow_recipe<'a>(
        &'a mut self,
        record: Record<'a>,
        rules: Rules,
    ) -> Result<Record<'a>, RecordError> {
        let raw = match record.content {
            Content::Text(text) => RawFields::Text(text),
            Content::Ids(found) => RawFields::Ids(found.ids),
            _ => unreachable!("only JSON holds examples"),
        };
        with_all_fields(&raw, rules, || match rules.steps.template {
            Some(template) => self.render(template, &raw, rules),
            None if rules.wants_pairs => {
                let cause = "it is only a text or ids, and objective \"pairs\" needs records with \
                             \"chosen\" and \"rejected\"";
                Err(RecordError::from(cause).never_skipped())
            }
            None => Ok(held_out(record, rules)),
        })
    }

    fn render(
        &mut self,
        template: &RecordTemplate,
        raw: &RawFields,
        rules: Rules,
    ) -> Result<Record<'_>, RecordError> {
        let (fields, mut revisions) = (template.fields.pick(raw)?, Revisions::default());
        revisions.note_if(floats::moved_in(&fields), Revision::ExactFloat);
        let rendered = template.render(&fields, raw, &mut revisions);
        let record = rendered.and_then(|it| self.keep_rendered(it, raw.size(), rules));
        let mut record = record.map_err(|it| it.by(revisions))?;
        record.revisions |= revisions;
        let Some(holdout) = rules.steps.holdout.filter(|it| it.is_default()) else {
            return Ok(held_out(record, rules));
        };
        holdout.judge_by(&mut record, template.fields.values(&fields));
        Ok(record)
    }

    fn keep_rendered(
        &mut self,
        rendered: Rendered,
        bytes: usize,
        rules: Rules,
    ) -> Result<Record<'_>, RecordError> {
        match rendered {
            Rendered::Text(text) => {
                self.text = text;
                Ok(Content::Text(&self.text).into())
            }
            Rendered::Example(record) if rules.wants_pairs => {
                let found = forms::find_pair(&record, rules.example_keys, rules.ignored, bytes)?;
                Ok(self.keep_example(found.expect("a template writes both sides"), rules))
            }
            Rendered::Example(record) => {
                Ok(self.keep_example(forms::of_template(&record, rules.ignored, bytes)?, rules))
            }
        }
    }

    fn keep_example(&mut self, found: CleanExample, rules: Rules) -> Record<'_> {
        let CleanExample { mut example, respellings, mut revisions, is_rejected } = found;
        revisions.note_if(is_rejected && !example.is_empty(), Revision::BadAnswer);
        revisions.note_if(floats::moved_in_example(&example), Revision::ExactFloat);
        example.set_train_on(rules.steps.train_on);
        let left_out = is_rejected.then_some(LeftOut::Rejected);
        Record {
            respellings,
            revisions,
            left_out,
            ..Content::Example(self.example.insert(example)).into()
        }
    }
}

pub fn fields_of<'a>(json: &'a str, rules: Rules) -> RawFields<'a> {
    if rules.syntax == Syntax::Cells { RawFields::Cells(json) } else { RawFields::Json(json) }
}

/// For a record whose `raw` fields serve all the steps.
fn with_all_fields<'a>(
    raw: &RawFields,
    rules: Rules,
    read: impl FnOnce() -> Result<Record<'a>, RecordError>,
) -> Result<Record<'a>, RecordError> {
    match rules.steps.labelling.is_set() {
        true => labelled(with_fields(raw, rules, read)?, raw, rules),
        false => with_fields(raw, rules, read),
    }
}

/// The record with what `id_key` and `keep` make of its `raw` fields.
pub fn labelled<'a>(
    mut record: Record<'a>,
    raw: &RawFields,
    rules: Rules,
) -> Result<Record<'a>, RecordError> {
    if record.left_out.is_none() {
        record.labels = Some(rules.steps.labelling.labels(raw)?.into());
    }
    Ok(record)
}

/// The record that `read` gives, as the recipe's expressions judge it by its `raw` fields.
pub fn with_fields<'a>(
    raw: &RawFields,
    rules: Rules,
    read: impl FnOnce() -> Result<Record<'a>, RecordError>,
) -> Result<Record<'a>, RecordError> {
    if !rules.steps.has_expressions() {
        return read();
    }
    let (steps, mut revisions) = (rules.steps, Revisions::default());
    let judge = |revisions: &mut Revisions| {
        if !steps.filter.map_or(Ok(true), |filter| filter.truth(raw, revisions))? {
            return Ok(Record::filtered());
        }
        let mut record = read()?;
        if let Some(holdout @ Holdout { by: Some(by), .. }) = steps.holdout {
            holdout.judge_by(&mut record, [by.value(raw, revisions)?]);
        }
        Ok(record)
    };
    let mut record = judge(&mut revisions).map_err(|it: RecordError| it.by(revisions))?;
    record.revisions |= revisions;
    Ok(record)
}

fn held_out<'a>(mut record: Record<'a>, rules: Rules) -> Record<'a> {
    if let Some(holdout) = rules.steps.holdout.filter(|it| it.by.is_none()) {
        holdout.judge(&mut record);
    }
    record
}

pub fn utf8(bytes: &[u8]) -> Result<&str, RecordError> {
    simdutf8::compat::from_utf8(bytes).map_err(|cause| {
        let valid = &bytes[..cause.valid_up_to()];
        match memchr::memchr_iter(b'\n', valid).count() {
            0 => not_utf8(&format!("at byte {}", valid.len() + 1)),
            before => not_utf8(&format!("in line {} of this document", before + 1)),
        }
    })
}

fn replace_lone_surrogates<'a>(bytes: &[u8], repaired_bytes: &'a mut Vec<u8>) -> &'a [u8] {
    bytes.clone_into(repaired_bytes);
    for at in memchr::memmem::find_iter(bytes, &LONE_SURROGATE) {
        char::REPLACEMENT_CHARACTER.encode_utf8(&mut repaired_bytes[at..]);
    }
    repaired_bytes
}

/// `lines`, with each CRLF made a line feed and any byte-order mark at a line's start removed.
fn tidy<'a>(lines: &'a str, buffer: &'a mut String) -> &'a str {
    if !lines.contains('\r') && !lines.contains(BYTE_ORDER_MARK) {
        return lines;
    }
    buffer.clear();
    for line in lines.split_inclusive('\n') {
        let line = line.trim_start_matches(BYTE_ORDER_MARK);
        match line.strip_suffix("\r\n") {
            Some(line) => buffer.extend([line, "\n"]),
            None => buffer.push_str(line),
        }
    }
    buffer
}

/// A paragraph up to the end of its last line that is not blank.
fn without_last_break(paragraph: &str) -> &str {
    let end = paragraph.trim_ascii_end().len();
    paragraph[end..].find('\n').map_or(paragraph, |at| &paragraph[..end + at])
}
