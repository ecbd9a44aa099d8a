//! Getting a ring: asking for it, mapping it, and falling back where the first choice fails.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::attachment::Attachment;
use super::call::{DaemonCall, out_of_turn};
use super::daemon_log::DaemonLog;
use super::gpu_ring::{GpuRing, Owned};
use super::options::{ReaderOptions, WhenFull};
use super::releases::Releases;
use crate::batch::{Flat, Shape};
use crate::error::{ErrorKind, Result, fail};
use crate::gpu::{CudaStream, DeviceMemory, Gpu, Pinned, SelfCheck};
use crate::job::{Backing, ExpandOn};
use crate::protocol::{Attached, Channel, DeviceSlots, Identity, Reply, Wait, Want};
use crate::ring::RingReader;

/// A request for a ring that the daemon has yet to answer.
pub struct Attaching {
    options: ReaderOptions,
    reading: Option<Identity>,
    want: Want,
    /// `None` after a failure; to poll then is to ask again.
    call: Option<DaemonCall>,
    /// Why each earlier choice was given up.
    setbacks: Vec<String>,
}

impl Attaching {
    pub fn begin(options: ReaderOptions, reading: Option<Identity>, want: Want) -> Result<Self> {
        let mut attaching = Self { options, reading, want, call: None, setbacks: Vec::new() };
        attaching.call = Some(attaching.ask()?);
        Ok(attaching)
    }

    /// The ring, unless `wait` ends first.
    pub fn poll(&mut self, wait: Wait) -> Result<Option<Attachment>> {
        loop {
            let mut call = self.call.take().map_or_else(|| self.ask(), Ok)?;
            let outcome = match call.reply(wait) {
                Ok(None) => {
                    self.call = Some(call);
                    return Ok(None);
                }
                Ok(Some((Reply::Attached(attached), channel))) => {
                    self.options.target = call.target;
                    self.map(*attached, channel, call.daemon_log)
                }
                Ok(Some(_)) => Err(out_of_turn()),
                Err(error) => Err(error),
            };
            match outcome {
                Ok(None) => {}
                Err(error) if error.kind() == ErrorKind::Gpu => {
                    let Some(next) = self.options.fallbacks.pop() else { return Err(error) };
                    let given_up =
                        std::mem::replace(&mut self.options.settings.placement.expand_on, next);
                    self.setbacks.push(format!("{} cannot be used ({error})", given_up.name()));
                }
                outcome => return outcome,
            }
        }
    }

    fn ask(&self) -> Result<DaemonCall> {
        self.options.call(self.reading.as_ref(), self.want.clone())
    }

    /// Maps the ring that the daemon has granted. `None` means that the request must be sent again.
    fn map(
        &mut self,
        attached: Attached,
        mut channel: Channel,
        daemon_log: DaemonLog,
    ) -> Result<Option<Attachment>> {
        self.options.settings.form.fit(&attached.about.fields)?;
        let mut descriptors = channel.take_descriptors().into_iter();
        let is_named = attached.ring.name.is_some();
        let descriptor = if is_named { None } else { descriptors.next() };
        if !is_named && descriptor.is_none() && self.options.settings.ring_backing == Backing::Auto
        {
            self.options.settings.ring_backing = Backing::Named;
            return Ok(None);
        }
        let ring = match RingReader::open(attached.ring.clone(), descriptor, channel.bell()) {
            // The daemon has died, and another reader has cleared up after it.
            Err(_) if is_named && !channel.is_open() => return Ok(None),
            ring => ring?,
        };
        let gpu =
            self.options.gpu.map(|gpu| self.connect_gpu(gpu, &attached, &ring, descriptors.next()));
        let (gpu, options) = (gpu.transpose()?, self.options.clone());
        let warning = (!self.setbacks.is_empty()).then(|| {
            let mode = options.settings.placement.expand_on.name();
            format!("expand_on is {mode:?}: {}", self.setbacks.join(", and "))
        });
        Ok(Some(Attachment::new(options, attached, channel, ring, gpu, daemon_log, warning)))
    }

    fn connect_gpu(
        &mut self,
        gpu: &'static Gpu,
        attached: &Attached,
        ring: &RingReader,
        exported: Option<OwnedFd>,
    ) -> Result<Arc<GpuRing>> {
        let placement = self.options.settings.placement;
        let slots = match placement.expand_on {
            _ if !placement.is_on_gpu() => None,
            ExpandOn::DaemonGpu => Some(import_slots(gpu, attached, exported)?),
            _ => self.check_and_allocate(gpu, attached)?,
        };
        // A ring with device slots in the daemon holds headers alone, so pinning it gains nothing.
        let is_idle = placement.is_on_gpu() && placement.expand_on == ExpandOn::DaemonGpu;
        let pinned =
            (!is_idle && placement.pin != Some(false)).then(|| Pinned::new(gpu, ring.memory()));
        let pinned = match pinned.transpose() {
            Err(error) if placement.pin.is_none() => {
                self.setbacks
                    .push(format!("the ring cannot be pinned, so copies are slower ({error})"));
                self.options.settings.placement.pin = Some(false);
                None
            }
            pinned => pinned?,
        };
        let releases = Releases::new(gpu, attached.ring.slots).into();
        Ok(GpuRing::new(gpu, Owned { stream: CudaStream::new(gpu)?, slots, pinned, releases }))
    }

    /// Runs the self-check, and makes device slots unless the caller has an allocator.
    fn check_and_allocate(
        &self,
        gpu: &'static Gpu,
        attached: &Attached,
    ) -> Result<Option<(DeviceMemory, DeviceSlots)>> {
        let (reader, slots) = (&self.options.settings, attached.ring.slots);
        let largest = Shape::largest(reader, attached.about.seq_len);
        gpu.device.check_budget(&reader.form, largest, slots)?;

        let runs_kernels = reader.placement.expand_on == ExpandOn::TrainerGpu;
        let scratch = if runs_kernels { Flat::max_bytes(&reader.form, largest) } else { 0 };
        let stride =
            (reader.form.bytes(largest).next_multiple_of(4) + scratch).next_multiple_of(512);
        let has_slots = self.options.when_full == WhenFull::Report;
        let bytes = if has_slots { SelfCheck::BYTES.max(slots * stride) } else { SelfCheck::BYTES };
        let memory = DeviceMemory::private(gpu, bytes)?;
        let check = SelfCheck::new(gpu, &memory)?;
        if runs_kernels { check.kernels() } else { check.copies() }?;
        drop(check);
        Ok(has_slots.then_some((memory, DeviceSlots { bytes, offset: 0, stride })))
    }
}

fn import_slots(
    gpu: &'static Gpu,
    attached: &Attached,
    exported: Option<OwnedFd>,
) -> Result<(DeviceMemory, DeviceSlots)> {
    let (Some(slots), Some(exported)) = (attached.device_slots, exported) else {
        fail!(Gpu, "the descriptor of the daemon's device memory did not arrive");
    };
    let memory = DeviceMemory::imported(gpu, exported, slots.bytes)?;
    SelfCheck::new(gpu, &memory)?.compare()?;
    Ok((memory, slots))
}
