//! What a reader asks its daemon for.

use super::call::DaemonCall;
use super::launch::Target;
use crate::error::Result;
use crate::gpu::{Device, Gpu};
use crate::job::{self, ExpandOn, ReaderSettings};
use crate::protocol::{Identity, PROTOCOL_VERSION, Request, Want};

/// What to do when the reader's batches would take every slot.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum WhenFull {
    /// Answer [`Next::SlotsHeld`] until one is released.
    #[default]
    Report,
    /// Copy the batch that would take the last slot out of the ring. A GPU reader that chooses this
    /// has an allocator of its own, always names its stream, and answers [`Next::Unmade`].
    Copy,
}

/// What a reader asks its daemon for, now and at every seek. A fallback changes that for good.
#[derive(Clone)]
pub struct ReaderOptions {
    pub target: Target,
    /// `expand_on` is one mode here, never `auto`.
    pub settings: ReaderSettings,
    pub when_full: WhenFull,
    /// The modes to fall back on. The last is tried first.
    pub fallbacks: Vec<ExpandOn>,
    /// The UUID of the reader's GPU, if either side uses one.
    uuid: Option<String>,
    /// The reader's GPU, if this process uses it.
    pub gpu: Option<&'static Gpu>,
}

impl ReaderOptions {
    /// Opens the reader's GPU before the daemon can, in case it admits only one process.
    pub fn new(target: Target, mut settings: ReaderSettings, when_full: WhenFull) -> Result<Self> {
        let placement = &mut settings.placement;
        let mut fallbacks = placement.choices(when_full == WhenFull::Copy);
        placement.expand_on = fallbacks.remove(0);
        fallbacks.reverse();

        let uses_gpu = placement.is_on_gpu() || placement.pin == Some(true);
        let number = match placement.device {
            job::DeviceSetting::Cuda(number) => number,
            job::DeviceSetting::Host => None,
        };
        let is_needed = uses_gpu || placement.expand_on == ExpandOn::DaemonGpu;
        let device = is_needed.then(|| Device::choose(number)).transpose()?;
        let uuid = device.as_ref().map(|device| device.uuid.clone());
        let gpu = device.filter(|_| uses_gpu).map(Device::open).transpose()?;
        Ok(Self { target, settings, when_full, fallbacks, uuid, gpu })
    }

    /// Connects, starting the daemon if need be, and sends a request.
    pub fn call(&self, reading: Option<&Identity>, want: Want) -> Result<DaemonCall> {
        let job = match &self.target {
            Target::Job { job, .. } => Some(job.to_settings()),
            Target::Socket(_) => None,
        };
        let request = Request {
            protocol: PROTOCOL_VERSION,
            job,
            reading: reading.cloned(),
            reader: self.settings.to_settings(),
            gpu: self.uuid.clone(),
            view: None,
            inputs: None,

            want,
        };
        DaemonCall::begin(&self.target, request)
    }
}
