//! The machine's kernel sets and ceilings.

use std::collections::BTreeMap;

use infer_prof_core::kernels::Isa;
use infer_prof_core::pool::Pool;
use infer_prof_core::{ceilings, timing};
use pyo3::prelude::*;

use crate::call::watched;

#[pyfunction]
pub fn kernel_sets() -> Vec<&'static str> {
    Isa::available().into_iter().map(Isa::name).collect()
}

#[pyfunction]
pub fn read_bandwidth(py: Python, threads: usize, working_set_bytes: usize, repeat: usize) -> PyResult<Vec<f64>> {
    watched(py, None, |watch| ceilings::read_bandwidth(&Pool::new(threads)?, working_set_bytes, repeat, watch))
}

#[pyfunction]
pub fn memory_bandwidth(py: Python, threads: usize, buffer_bytes: usize, repeat: usize) -> PyResult<Vec<f64>> {
    watched(py, None, |watch| ceilings::memory_bandwidth(&Pool::new(threads)?, buffer_bytes, repeat, watch))
}

#[pyfunction]
pub fn peak_flops(
    py: Python,
    threads: usize,
    repeat: usize,
) -> PyResult<BTreeMap<&'static str, (&'static str, Vec<f64>)>> {
    let peaks = watched(py, None, |watch| ceilings::peak_flops(&Pool::new(threads)?, repeat, watch))?;
    Ok(peaks.into_iter().map(|peak| (peak.kind.name(), (peak.instruction, peak.samples))).collect())
}

#[pyfunction]
pub fn write_bandwidth(py: Python, working_set_bytes: usize, repeat: usize) -> PyResult<Vec<f64>> {
    watched(py, None, |watch| ceilings::write_bandwidth(working_set_bytes, repeat, watch))
}

#[pyfunction]
pub fn lap_seconds() -> f64 {
    timing::lap_seconds()
}
