//! Calling into the core: without the GIL, open to Ctrl-C, and with its errors as Python's.

use std::sync::{Mutex, MutexGuard, PoisonError};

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

/// Only call this without the GIL: the holder of a lock may be waiting for it, to look for signals.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    // What the locks guard is scratch, or marks itself as broken.
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
