//! Where a reader's fields are built, and where it finds them.

use serde::{Deserialize, Serialize, Serializer};

use super::values::Values;
use crate::error::{Result, fail};

/// The `device` setting. Whether host arrays are NumPy's or torch's is Python's affair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceSetting {
    Host,
    /// By the number that it has in the reader's process, or the reader's current one.
    Cuda(Option<u16>),
}

/// The `expand_on` setting. Each value but `Auto` is called a mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ExpandOn {
    Auto,
    DaemonGpu,
    TrainerGpu,
    Cpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Placement {
    pub device: DeviceSetting,
    pub expand_on: ExpandOn,
    pub pin: Option<bool>,
}

impl Placement {
    pub(super) fn parse(values: &Values) -> Result<Self> {
        let placement = Self {
            device: values.text("device")?.map_or(Ok(DeviceSetting::Host), DeviceSetting::parse)?,
            expand_on: values.choice("expand_on")?.unwrap_or(ExpandOn::Auto),
            pin: values.flag("pin")?,
        };
        if placement.expand_on == ExpandOn::TrainerGpu && !placement.is_on_gpu() {
            fail!(Settings, "expand_on \"trainer-gpu\" needs device \"cuda\"");
        }
        Ok(placement)
    }

    /// Whether the reader finds its fields in device memory.
    pub fn is_on_gpu(&self) -> bool {
        self.device != DeviceSetting::Host
    }

    /// The modes to try, in order.
    ///
    /// `trainer-gpu` costs a step least, for a caller that always names its CUDA stream. A C program
    /// need not, and then only `daemon-gpu` gives it a batch without waiting for the GPU.
    pub fn choices(&self, names_streams: bool) -> Vec<ExpandOn> {
        use ExpandOn::{Auto, Cpu, DaemonGpu, TrainerGpu};
        match self.expand_on {
            Auto if !self.is_on_gpu() => vec![Cpu],
            Auto if names_streams => vec![TrainerGpu, DaemonGpu, Cpu],
            Auto => vec![DaemonGpu, TrainerGpu, Cpu],
            named => vec![named],
        }
    }
}

impl ExpandOn {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::DaemonGpu => "daemon-gpu",
            Self::TrainerGpu => "trainer-gpu",
            Self::Cpu => "cpu",
        }
    }
}

impl DeviceSetting {
    fn parse(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Self::Host),
            ("cuda", _) => Ok(Self::Cuda(None)),
            (_, Some(Ok(number))) => Ok(Self::Cuda(Some(number))),
            _ => fail!(
                Settings,
                "device must be \"cpu\", \"cuda\", \"cuda:N\" or left out, not {:?}",
                crate::text::excerpt(text)
            ),
        }
    }
}

impl Serialize for DeviceSetting {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Host => serializer.serialize_str("cpu"),
            Self::Cuda(None) => serializer.serialize_str("cuda"),
            Self::Cuda(Some(number)) => serializer.collect_str(&format_args!("cuda:{number}")),
        }
    }
}
