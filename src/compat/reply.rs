//! What an operation gives back to Python: plain values as JSON, and arrays for NumPy.

use serde_json::{Value, json};

use crate::error::{Error, Result, error};

/// The result of one operation.
#[derive(Default)]
pub struct CompatReply {
    value: Value,
    arrays: Vec<NumpyArray>,
}

/// An array for NumPy.
#[allow(missing_docs)]
pub enum NumpyArray {
    U16(Vec<u16>),
    I32(Vec<i32>),
    I64(Vec<i64>),
    F32(Vec<f32>),
}

impl CompatReply {
    /// A failure, as an object with the error's `kind` and `message`.
    pub fn of_error(error: &Error) -> Self {
        Self::of(json!(error))
    }

    /// The reply's plain values.
    pub fn json(&self) -> String {
        self.value.to_string()
    }

    /// The reply's arrays, in the order that the operation documents.
    pub fn arrays(&self) -> &[NumpyArray] {
        &self.arrays
    }

    pub(super) fn of(value: Value) -> Self {
        Self { value, arrays: Vec::new() }
    }

    pub(super) fn with(mut self, array: impl Into<NumpyArray>) -> Self {
        self.arrays.push(array.into());
        self
    }
}

impl From<Vec<f32>> for NumpyArray {
    fn from(values: Vec<f32>) -> Self {
        Self::F32(values)
    }
}

impl From<Vec<i32>> for NumpyArray {
    fn from(values: Vec<i32>) -> Self {
        Self::I32(values)
    }
}

impl From<Vec<i64>> for NumpyArray {
    fn from(values: Vec<i64>) -> Self {
        Self::I64(values)
    }
}

/// An empty array with room for `len` values. The user chose that size, and a failed allocation
/// would end their process.
pub fn room_for<T>(len: u64) -> Result<Vec<T>> {
    let mut values = Vec::new();
    match values.try_reserve_exact(len as usize) {
        Ok(()) => Ok(values),
        Err(_) => Err(error!(System, "there is no memory for an array of {len} values")),
    }
}
