//! A reader: a position in a stream, and a ring that delivers from there.

use serde_json::{Value, json};

use super::attaching::Attaching;
use super::attachment::Attachment;
use super::bookmark;
use super::call::{Counting, Stopwatch};
use super::daemon_log::MAX_DEATHS;
use super::launch::Target;
use super::list_files::ListFiles;
use super::loading::Loading;
use super::next::{Next, SlotNews, ToMake};
use super::options::ReaderOptions;
use super::ramp_progress::RampProgress;
use super::skipping::Skipping;
use super::stats::{Setup, Stats};
use crate::batch::{Array, HEADER_BYTES, Header, Shape};
use crate::error::{Error, ErrorKind, Result, fail};
use crate::gpu::StreamId;
use crate::job::{StepSizes, StreamVersion};
use crate::ledger::{Repeats, Stage};
use crate::protocol::{About, Identity, Process, Wait, Want};
use crate::state::{self, History, Position, SavedBy, SavedDeal, State, WindowStart};
use crate::text::printable;

/// One attached client.
pub struct Reader {
    options: ReaderOptions,
    setup: Setup,
    link: Link,
    /// The stream that the caller will use its next batches on.
    stream: Option<StreamId>,
    warnings: Vec<String>,
    list_files: ListFiles,
    /// Follows what was returned, never what was prefetched.
    position: Position,
    ramp: RampProgress,
    /// How often a new bookmark has become due.
    bookmarks: u64,
    /// The position before the last slot, until the caller keeps that slot.
    before: Option<EarlierPosition>,
    /// A state that the daemon has been asked about.
    loading: Option<Box<Loading>>,
    /// Steps that the daemon has been asked to pass over.
    skipping: Option<Box<Skipping>>,
    /// Why it gives no batch until it has loaded a state.
    needs_state: Option<Error>,
    /// How many daemons have died since the last batch.
    deaths: u32,
    stats: Stats,
    stopwatch: Stopwatch,
    process: Process,
}

/// A position, with its window only if the next one has another. A copy of that would cost every take.
struct EarlierPosition {
    row: u64,
    step: u64,
    micro_step: u32,
    digest: Option<u64>,
    window: Option<WindowStart>,
}

enum Link {
    /// A new ring has been asked for, at `position`.
    Seeking(Box<Attaching>),
    Attached(Box<Attachment>),
}

impl Reader {
    /// `resumed` has the `ramp_steps` of the state that it opens at.
    pub(super) fn new(mut attachment: Attachment, resumed: Option<u64>) -> Self {
        let version = StreamVersion::new(attachment.about.identity.fingerprint.stream_version);
        let repeats = attachment.repeats.take();
        let mut reader = Self {
            options: attachment.options.clone(),
            setup: Setup::of(&attachment),
            stream: None,
            warnings: std::mem::take(&mut attachment.warnings),
            list_files: ListFiles::now(&attachment.about.exclude_files),
            position: attachment.start.clone(),
            ramp: attachment.ramp_after(resumed.unwrap_or(0)),
            bookmarks: 0,
            before: None,
            loading: None,
            skipping: None,
            needs_state: version
                .filter(|_| resumed.is_none())
                .and_then(|it| it.check_starts_runs().err()),
            deaths: 0,
            stats: Stats::new(),
            stopwatch: Stopwatch::new(attachment.options.settings.timeout()),
            link: Link::Attached(Box::new(attachment)),
            process: Process::current(),
        };
        reader.warn_of_the_job(&[]);
        reader.note_repeats(repeats);
        reader
    }

    /// Names the CUDA stream that the next batches will be used on. They are then ready in its order,
    /// and no call waits for the GPU.
    pub fn set_stream(&mut self, stream: StreamId) {
        self.stream = Some(stream);
    }

    /// Fails if a batch that is taken now would go into a CUDA graph. Call it before a take.
    pub fn refuse_capture(&self) -> Result<()> {
        let (Some(gpu), Some(stream)) = (self.options.gpu, self.stream) else { return Ok(()) };
        self.check_process()?;
        if gpu.is_capturing(stream)? {
            fail!(
                Gpu,
                "a batch cannot be taken while a CUDA graph is captured, as every replay would read \
                 memory that has been used again: take it before, and copy it into the graph's inputs"
            );
        }
        Ok(())
    }

    /// What is ready in the ring. Within a window, a host reader makes no system call and reads no clock.
    pub fn next_ready(&mut self) -> Result<Next> {
        self.check_process()?;
        self.needs_state.clone().map_or(Ok(()), Err)?;
        self.ramp.check(&self.position)?;
        let Link::Attached(attachment) = &mut self.link else { return Ok(Next::Pending) };
        let (next, progress) = match attachment.next(self.stream) {
            Err(error) if self.can_restart(&error) => (Next::Pending, None),
            outcome => outcome?,
        };
        if let Some(progress) = progress {
            self.advance(progress);
        }
        Ok(next)
    }

    /// The next batch, or the reason that there is none.
    pub fn next(&mut self, wait: Wait) -> Result<Next> {
        loop {
            match self.next_ready()? {
                Next::Pending => {}
                next => return Ok(next),
            }
            let has_news = match &mut self.link {
                Link::Attached(attachment) if attachment.has_died => Some(self.restart()?),
                // That is the trainer's own work, and no fault of the daemon's.
                Link::Attached(attachment) if attachment.waits_for_gpu() => {
                    attachment.wait(wait)?
                }
                Link::Attached(attachment) => {
                    self.stopwatch.time(wait, |wait| attachment.wait(wait))?
                }
                Link::Seeking(attaching) => {
                    let attachment = self.stopwatch.time(wait, |wait| attaching.poll(wait))?;
                    attachment.map(|attachment| self.adopt(attachment))
                }
            };
            if has_news.is_none() {
                return Ok(Next::Pending);
            }
        }
    }

    /// Whether its ring has an epoch's end next, unless `wait` ends first. It takes nothing.
    pub fn is_at_end(&mut self, wait: Wait) -> Result<Option<bool>> {
        let (Link::Attached(attachment), false) = (&mut self.link, self.process.has_forked())
        else {
            return Ok(Some(false));
        };
        self.stopwatch.time(wait, |wait| attachment.has_end_next(wait))
    }

    /// The next batch to make, if one is ready and due, and how many are made before it. The caller
    /// drops any others that it has, as a move has left those behind.
    pub fn make_ahead(&mut self) -> Result<Option<(ToMake, usize)>> {
        self.check_process()?;
        let Link::Attached(attachment) = &mut self.link else { return Ok(None) };
        let (before, stream) = (attachment.made(), self.stream.unwrap_or(StreamId::DEFAULT));
        Ok(attachment.make_ahead(stream)?.map(|batch| (batch, before)))
    }

    /// Answers [`ToMake::Memory`], with an address for each array.
    ///
    /// # Safety
    /// Each address must be device memory with room for its array, and `scratch` for `scratch_bytes`.
    /// All must stay valid until the reader's stream has passed this call.
    pub unsafe fn transfer(&mut self, addresses: &[u64], scratch: u64) -> Result<()> {
        self.check_process()?;
        let Link::Attached(attachment) = &mut self.link else {
            fail!(System, "the reader was moved while a batch was being taken");
        };
        let stream = self.stream.unwrap_or(StreamId::DEFAULT);
        // SAFETY: passed on from the caller.
        unsafe { attachment.transfer(addresses, scratch, stream) }
    }

    /// Says that the caller has what was returned so far, so that it cannot be taken back.
    pub fn keep(&mut self) {
        self.before = None;
    }

    /// Makes the last batch or end of epoch come again, for a caller that was interrupted with it.
    /// Those that it was making come again too.
    pub fn take_back(&mut self) -> Result<()> {
        let Some(EarlierPosition { row, step, micro_step, digest, window }) = self.before.take()
        else {
            if !matches!(&self.link, Link::Attached(attachment) if attachment.made() > 0) {
                return Ok(());
            }
            self.check_process()?;
            return self.seek_in(self.setup.about.identity.clone(), self.position.clone());
        };
        let window = window.unwrap_or_else(|| self.position.window.clone());
        self.seek(Position { window, row, step, micro_step, digest })
    }

    /// Whether [`Self::take_warning`] has one.
    pub fn has_warning(&self) -> bool {
        !self.warnings.is_empty()
    }

    /// Something that the user should hear, once.
    pub fn take_warning(&mut self) -> Option<String> {
        self.has_warning().then(|| self.warnings.remove(0))
    }

    /// Goes to the start of `epoch`, unless the reader is inside it.
    pub fn set_epoch(&mut self, epoch: u64) -> Result<()> {
        if epoch >= Position::MAX_COUNT {
            fail!(Settings, "the epoch must be from 0 to {}", Position::MAX_COUNT - 1);
        }
        if epoch == self.position.window.epoch {
            return Ok(());
        }
        if self.has_limits() && self.position.step > 0 && epoch > self.position.window.epoch {
            fail!(
                Settings,
                "epoch {epoch} would start every source afresh, and so take it past max_passes or \
                 max_tokens. Train in one loop, and raise the limits for a longer one; or, to read \
                 the same batches again, leave set_epoch out"
            );
        }
        self.seek(Position::of_epoch(epoch, self.setup.about.paths.len()))
    }

    fn has_limits(&self) -> bool {
        self.setup.about.saved_sources.iter().any(|it| it.limits.is_set())
    }

    /// Goes to the start of this epoch. If a replan was made in it, the job runs as if it were new.
    pub fn rewind(&mut self) -> Result<()> {
        let WindowStart { epoch, .. } = self.position.window;
        match self.position.window.follows_replan() {
            true => self.start_afresh(epoch),
            false => self.seek(Position::of_epoch(epoch, self.setup.about.paths.len())),
        }
    }

    /// Goes to the start of an epoch as a new reader would find it, without any replan.
    pub fn start_afresh(&mut self, epoch: u64) -> Result<()> {
        self.check_process()?;
        let start = Position::of_epoch(epoch, self.setup.about.paths.len());
        if self.setup.about.identity.history.replan.is_none() {
            return self.seek(start);
        }
        let identity =
            Identity { history: History::default(), ..self.setup.about.identity.clone() };
        self.seek_in(identity.clone(), start)?;
        self.setup.about.identity = identity;
        Ok(())
    }

    /// Passes over `steps` steps, counting one that is begun, unless `wait` ends first. It stops at an
    /// epoch's end. Only steps of tokens need a wait, as the daemon must pack them to find their end.
    pub fn skip_steps(&mut self, steps: u64, wait: Wait) -> Result<Option<()>> {
        if steps == 0 {
            return Ok(Some(()));
        }
        let About { identity, paths, .. } = &self.setup.about;
        let to = match &self.options.settings.step_sizes {
            StepSizes::Rows(ramp) => {
                Some(self.position.after_steps(steps, ramp, identity.fingerprint.repeats()))
            }
            StepSizes::Tokens(_) => None,
        };
        if steps >= Position::MAX_COUNT || to.iter().any(|to| !to.is_plausible(paths.len(), 1)) {
            fail!(
                Settings,
                "cannot skip {steps} steps: the count must be 0 or more, and not absurd"
            );
        }
        let skipped = match to {
            Some(to) => Some(self.seek(to)?),
            None => self.skip_in_daemon(steps, wait)?,
        };
        Ok(skipped.inspect(|()| self.stats.skipped_steps += steps))
    }

    fn skip_in_daemon(&mut self, steps: u64, wait: Wait) -> Result<Option<()>> {
        self.check_process()?;
        let from = self.position.clone();
        let begun = self.skipping.take().filter(|it| it.from == from && it.steps == steps);
        let begin = || {
            Skipping::begin(&self.options, &self.setup.about.identity, from, steps).map(Box::new)
        };
        let mut skipping = begun.map_or_else(begin, Ok)?;
        let Some(attachment) = skipping.poll(wait)? else {
            self.skipping = Some(skipping);
            return Ok(None);
        };
        self.move_to(attachment.start.clone());
        self.adopt(attachment);
        Ok(Some(()))
    }

    /// Starts a count of this epoch's steps, which reads the whole epoch.
    pub fn count_steps(&self) -> Result<Counting> {
        self.check_process()?;
        let window = &self.position.window;
        let want = Want::StepCount { epoch: window.epoch, follows_replan: window.follows_replan() };
        self.options.call(Some(&self.setup.about.identity), want).map(Counting)
    }

    /// The state to resume from. It needs no daemon.
    pub fn save_state(&self) -> Value {
        state::save(self.state())
    }

    /// The state that the reader would have at the start of `epoch`. It does not move.
    pub fn save_state_at(&self, epoch: u64) -> Value {
        state::save(self.state_at(Position::of_epoch(epoch, self.setup.about.paths.len())))
    }

    /// What [`super::state_after`] needs for the last batch, and for all that follow while
    /// [`Self::bookmark_number`] stays the same.
    pub fn bookmark(&self) -> String {
        bookmark::make(self.state(), &self.options.settings)
    }

    /// It grows when the reader gets a new ring, as after any move, or enters a window.
    pub fn bookmark_number(&self) -> u64 {
        self.bookmarks
    }

    pub(super) fn state(&self) -> State {
        self.state_at(self.position.clone())
    }

    fn state_at(&self, position: Position) -> State {
        let About { identity: Identity { fingerprint, history, .. }, saved_sources, .. } =
            &self.setup.about;
        State {
            saved_by: SavedBy::this_release(),
            fingerprint: fingerprint.clone(),
            sources: saved_sources.clone(),
            history: history.clone(),
            deal: SavedDeal::at(&position, fingerprint, &self.options.settings),
            ramp_steps: if position.window.epoch > 0 { self.ramp.at(&self.position) } else { 0 },
            position,
        }
    }

    /// Goes on from a saved state, unless `wait` ends first. A state that is refused changes nothing.
    /// If it `may_replan`, the state may be of a job with another plan.
    pub fn load_state(&mut self, text: &str, may_replan: bool, wait: Wait) -> Result<Option<()>> {
        self.check_process()?;
        let state = state::parse(text)?;
        let reads_lists = may_replan && !self.list_files.is_empty();
        if self.is_sound() && state == self.state() && !reads_lists {
            return Ok(Some(()));
        }
        let begun =
            self.loading.take().filter(|it| it.state == state && it.may_replan == may_replan);
        let begin = || {
            Loading::begin(&self.options, &self.setup.about.identity, state, may_replan)
                .map(Box::new)
        };
        let mut loading = begun.map_or_else(begin, Ok)?;
        let Some(mut attachment) = loading.poll(wait)? else {
            self.loading = Some(loading);
            return Ok(None);
        };
        let (known_warnings, repeats) =
            (std::mem::take(&mut self.setup.about.warnings), attachment.repeats.take());
        self.move_to(attachment.start.clone());
        if reads_lists {
            self.list_files = ListFiles::now(&attachment.about.exclude_files);
        }
        self.ramp = attachment.ramp_after(loading.state.ramp_steps);
        self.adopt(attachment);
        self.warn_of_the_job(&known_warnings);
        self.note_repeats(repeats);
        self.needs_state.take_if(|_| loading.state.is_of_a_run());
        Ok(Some(()))
    }

    /// What was delivered, and what the settings did on the way. It needs no daemon.
    pub fn stats(&self) -> Value {
        let ready = match &self.link {
            Link::Attached(attachment) => attachment.ready() as u64,
            Link::Seeking(_) => 0,
        };
        self.stats.report(&self.setup, ready)
    }

    /// The arrays that a batch with this header has.
    pub fn arrays_of(&self, header: &Header) -> impl Iterator<Item = Array> {
        self.options.settings.form.arrays(header.shape)
    }

    /// The form of this reader's batches, and what made their ids.
    pub fn describe(&self) -> Value {
        let form = &self.options.settings.form;
        let array = |array: Array| json!({"name": form.name_of(&array), "dtype": array.dtype, "ndim": array.ndim});
        json!({
            "settings": self.options.settings,
            "packing": self.setup.about.identity.fingerprint.settings.get("packing"),
            "of_job": form.of_job,
            "is_endless": self.setup.about.is_endless,
            "has_limits": self.has_limits(),
            "tokenizer": self.setup.about.tokenizer,
            "gpu": self.options.gpu.map(|gpu| gpu.device.number),
            "payload_bytes": self.setup.ring.slot_bytes - HEADER_BYTES,
            "arrays": form.arrays(Shape::default()).map(array).collect::<Value>(),
        })
    }

    /// Queues the daemon's warnings that were not among those `before`. Every rank has the same
    /// ones, so one rank gives them.
    fn warn_of_the_job(&mut self, before: &[String]) {
        if self.options.settings.is_first_rank() {
            let new = self.setup.about.warnings.iter().filter(|it| !before.contains(it));
            self.warnings.extend(new.cloned());
        }
    }

    fn note_repeats(&mut self, repeats: Option<Repeats>) {
        if let Some(repeats) = repeats {
            self.stats.repeats = self.stats.repeats + repeats;
            self.warnings
                .extend(self.options.settings.is_first_rank().then(|| repeats.to_string()));
        }
    }

    fn adopt(&mut self, mut attachment: Attachment) {
        (self.options, self.setup) = (attachment.options.clone(), Setup::of(&attachment));
        self.warnings.append(&mut attachment.warnings);
        self.bookmarks += 1;
        self.link = Link::Attached(Box::new(attachment));
    }

    fn advance(&mut self, SlotNews { header, note, was_copied }: SlotNews) {
        self.stopwatch.restart();
        self.stats.tally.add(&header, note.as_ref());
        let Position { row, step, micro_step, digest, .. } = self.position;
        let window = note.map(|note| {
            if self.options.settings.is_first_rank() {
                self.warnings.extend(self.list_files.take_edits());
            }
            self.ramp.leave(&self.position);
            self.bookmarks += 1;
            self.position.digest = note.digest;
            std::mem::replace(&mut self.position.window, note.window)
        });
        self.before = Some(EarlierPosition { row, step, micro_step, digest, window });
        self.position.row = header.next_row;
        self.position.step = header.next_step;
        self.position.micro_step = header.next_micro_step;
        self.deaths = 0;
        self.stats.copied_batches += u64::from(was_copied);
        let (waited, Link::Attached(attachment)) =
            (std::mem::take(&mut self.stopwatch.unblamed), &self.link)
        else {
            return;
        };
        self.stats.traffic = bytemuck::cast(attachment.ring.memory().control().traffic());
        self.stats.cache = bytemuck::cast(attachment.ring.memory().control().cache());
        if !waited.is_zero() {
            let stage = Stage::ALL.get(header.stage as usize).copied().unwrap_or(Stage::Expand);
            self.warnings.extend(self.stats.add_wait(stage, waited, &self.setup));
            attachment.ring.memory().control().show_waits(self.stats.waits.0);
        }
    }

    /// Asks for a new ring at `position`. Batches from the old one stay valid.
    fn seek(&mut self, position: Position) -> Result<()> {
        self.check_process()?;
        if position == self.position && self.is_sound() {
            return Ok(());
        }
        self.seek_in(self.setup.about.identity.clone(), position)
    }

    fn seek_in(&mut self, stream: Identity, position: Position) -> Result<()> {
        let attaching = Attaching::begin(
            self.options.clone(),
            Some(stream),
            Want::Batches { from: Some(position.clone()) },
        )?;
        self.link = Link::Seeking(Box::new(attaching));
        self.move_to(position);
        Ok(())
    }

    fn move_to(&mut self, position: Position) {
        self.ramp.leave(&self.position);
        (self.position, self.before, self.skipping) = (position, None, None);
        self.stats.tally.leave_ring();
        self.stopwatch.restart();
    }

    /// Whether its ring will go on delivering.
    fn is_sound(&self) -> bool {
        matches!(&self.link, Link::Attached(attachment) if attachment.end.is_none())
    }

    /// A daemon that a user started by hand is theirs to start again.
    fn can_restart(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::DaemonLost
            && matches!(&self.link, Link::Attached(attachment) if attachment.has_died)
            && matches!(self.options.target, Target::Job { .. })
    }

    /// Goes on from the same position with a new daemon. It is called once the old ring is empty.
    fn restart(&mut self) -> Result<()> {
        let Link::Attached(attachment) = &self.link else { return Ok(()) };
        if self.deaths + 1 >= MAX_DEATHS {
            return Err(attachment.daemon_log.keeps_dying());
        }
        let (pid, last_words) = (attachment.about.daemon_pid, attachment.daemon_log.last_words());
        self.seek(self.position.clone())?;
        if self.deaths == 0 {
            let Position { window, step, .. } = &self.position;
            self.warnings.push(printable(&format!(
                "the daemon (pid {pid}) died, and another goes on with the same stream from step \
                 {step} of epoch {}. {last_words}",
                window.epoch
            )));
        }
        self.deaths += 1;
        self.stats.restarts += 1;
        Ok(())
    }

    fn check_process(&self) -> Result<()> {
        if self.process.has_forked() {
            fail!(
                System,
                "this loader belongs to the process that forked this one: make a new one here. \
                 It needs no DataLoader workers"
            );
        }
        Ok(())
    }
}
