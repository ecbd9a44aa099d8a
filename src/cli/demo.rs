//! `batchring demo`: this process reads from a daemon in a second one.

use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::time::Instant;

use serde_json::{Value, json};

use super::output::print;
use super::rows::{self, FIELDS, LEGEND};
use crate::batch::Form;
use crate::client::{Batch, BatchLocation, Host, Next, Opening, Reader};
use crate::error::{ErrorKind, Result, error};
use crate::gpu::Device;
use crate::protocol::Wait;
use crate::tokenize::decode_builtin;

/// One document a line.
const PASSAGES: &str = include_str!("demo_corpus.txt");

/// The passages are repeated, so that there is enough to time.
const COPIES: usize = 10_000;

pub fn run() -> Result<()> {
    let system = |cause: io::Error| error!(System, "cannot set up the demo: {cause}");
    let corpus = write_corpus().map_err(system)?;
    let executable = std::env::current_exe().map_err(system)?;
    let open = |mut settings: Value| {
        // The file has no name, so nothing is left behind; the daemon reaches it through /proc.
        settings["data"] = format!("/proc/{}/fd/{}", std::process::id(), corpus.as_raw_fd()).into();
        settings["tokenizer"] = "builtin".into();
        (settings["rank"], settings["world_size"]) = (0.into(), 1.into());
        let Value::Object(settings) = settings else { unreachable!("they are written as objects") };
        Opening::of_job(settings, Host { executable: Some(executable.clone()), ..Host::default() })?
            .finish()
    };

    let small = |expand_on: &str| {
        open(json!({
            "seq_len": 256, "micro_batch_size": 3, "shuffle_tokens": 3000, "fields": FIELDS,
            "expand_on": expand_on,
        }))
    };
    let on_gpu = Device::choose(None).map(|device| (small("daemon-gpu"), device.name));
    let (mut reader, builder) = match on_gpu {
        Ok((Err(error), _)) if error.kind() == ErrorKind::Gpu => {
            (small("cpu")?, format!("on the CPU, as the GPU cannot be used ({error})"))
        }
        Ok((reader, name)) => (reader?, format!("with CUDA kernels on the {name}")),
        Err(_) => (small("cpu")?, "on the CPU, as there is no GPU".to_owned()),
    };
    let expand_on = reader.stats()["expand_on"].clone();
    let (daemon, this) = (&reader.stats()["daemon_pid"], std::process::id());
    print(&format!(
        "A daemon (pid {daemon}) tokenizes, shuffles and packs {} short documents, one token a byte.\n\
         It builds the tensors {builder}.\n\
         This process (pid {this}) reads a batch of 3 x 256 from its shared memory:\n\n",
        PASSAGES.lines().count()
    ))?;
    if let Some(batch) = next(&mut reader)? {
        print(&format!("{}{LEGEND}\n\n", rows::render(&to_rows(&batch), false)))?;
    }
    drop(reader);

    let started = Instant::now();
    let mut reader = open(json!({"seq_len": 2048, "micro_batch_size": 8, "expand_on": expand_on}))?;
    while next(&mut reader)?.is_some() {}
    let (seconds, stats) = (started.elapsed().as_secs_f64(), reader.stats());
    let number = |name: &str| stats[name].as_f64().unwrap_or_default();
    print(&format!(
        "One epoch over {COPIES} copies of them, in batches of 8 x 2048, start-up included:\n  \
         {} batches, {} tokens in {seconds:.2} s: {:.0} M tokens/s, rows {:.2}% full\n\
         A real tokenizer costs more than this one. Try yours: \
         batchring preview DATA --tokenizer NAME\n",
        stats["batches"],
        stats["tokens"],
        number("tokens") / seconds / 1e6,
        100.0 * number("fill"),
    ))
}

fn write_corpus() -> io::Result<std::fs::File> {
    let lines: String =
        PASSAGES.lines().map(|text| format!("{}\n", json!({"text": text}))).collect();
    let mut file = BufWriter::with_capacity(1 << 20, tempfile::tempfile()?);
    (0..COPIES).try_for_each(|_| file.write_all(lines.as_bytes()))?;
    Ok(file.into_inner()?)
}

fn next(reader: &mut Reader) -> Result<Option<Batch>> {
    Ok(match reader.next(Wait::FOREVER)? {
        Next::Batch(batch) => Some(batch),
        _ => None,
    })
}

fn to_rows(batch: &Batch) -> Vec<rows::ShownRow> {
    let BatchLocation::Host(payload) = batch.location() else {
        unreachable!("no device was asked for")
    };
    // SAFETY: the batch is borrowed, so its memory is alive, and nothing here writes to it.
    rows::rows(unsafe { payload.as_ref() }, &Form::of(&FIELDS), batch.header(), decode_builtin)
}
