//! Calling into the core: without the GIL, open to Ctrl-C, and with its errors as Python's.

use infer_prof_core::kernels::Isa;
use infer_prof_core::timing::{Lap, Stopwatch};
use infer_prof_core::{Error, Result};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(infer_prof.errors, InferProfError);
import_exception!(infer_prof.errors, ModelError);
import_exception!(infer_prof.errors, UnsupportedModelError);

pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Input(_) => InferProfError::new_err(message),
        Error::UnsupportedType { .. } => UnsupportedModelError::new_err(message),
        Error::Interrupted => PyKeyboardInterrupt::new_err(()),
        _ => ModelError::new_err(message),
    }
}

/// Runs `work` without the GIL. A signal handler's exception stops it at its next poll, and is raised.
pub fn watched<T: Send>(
    py: Python,
    laps: Option<&mut Vec<Lap>>,
    work: impl FnOnce(&mut Stopwatch) -> Result<T> + Send,
) -> PyResult<T> {
    let mut signal = None;
    let result = py.detach(|| {
        let mut interrupted = || {
            signal = Python::attach(|py| py.check_signals()).err();
            signal.is_some()
        };
        work(&mut Stopwatch::new(laps.map(|laps| &mut *laps), Some(&mut interrupted)))
    });
    result.map_err(|error| signal.unwrap_or_else(|| raise(error)))
}

pub fn refuse<T>(message: String) -> PyResult<T> {
    Err(raise(Error::Input(message)))
}

/// The kernel set that `INFER_PROF_ISA` names, or the best.
pub fn forced_isa() -> Result<Isa> {
    let name = std::env::var("INFER_PROF_ISA").unwrap_or_default().trim().to_lowercase();
    Isa::select(Some(name.as_str()).filter(|name| !name.is_empty()))
}

/// Token ids. One that no vocabulary holds is the user's mistake, and not an `OverflowError`.
#[derive(Default)]
pub struct Ids(pub Vec<u32>);

impl Ids {
    pub fn narrow(ids: &[i64]) -> PyResult<Self> {
        let outside = |id| format!("The token id {id} is outside the model's vocabulary. Use ids from `encode`.");
        ids.iter().map(|&id| u32::try_from(id).or_else(|_| refuse(outside(id)))).collect::<PyResult<_>>().map(Self)
    }
}

impl FromPyObject<'_, '_> for Ids {
    type Error = PyErr;

    fn extract(ids: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Self::narrow(&ids.extract::<Vec<i64>>()?)
    }
}
