//! What a daemon has asked of the network.

use bytemuck::{Pod, Zeroable};
use serde_json::{Value, json};

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Traffic {
    pub bytes: u64,
    pub requests: u64,
    pub retries: u64,
    pub wait_ns: u64,
}

impl Traffic {
    /// docs/monitoring.md defines the keys.
    pub fn report(self) -> Value {
        let Self { bytes, requests, retries, wait_ns } = self;
        let wait_s = wait_ns as f64 / 1e9;
        json!({"bytes": bytes, "requests": requests, "retries": retries, "wait_s": wait_s})
    }
}
