//! The machine's kernel sets and ceilings.

use std::collections::BTreeMap;

use infer_prof_core::kernels::Isa;
use infer_prof_core::pool::Pool;
use infer_prof_core::{ceilings, timing};
use pyo3::prelude::*;

use crate::call::{forced_isa, watched};

#[pyfunction]
pub fn kernel_sets() -> Vec<&'static str> {
    Isa::available().into_iter().map(Isa::name).collect()
}

#[pyfunction]
#[pyo3(signature = (threads, working_set_bytes, repeat, isa=None))]
pub fn read_bandwidth(
    py: Python,
    threads: usize,
    working_set_bytes: usize,
    repeat: usize,
    isa: Option<&str>,
) -> PyResult<Vec<f64>> {
    watched(py, None, |watch| {
        ceilings::read_bandwidth(Isa::select(isa)?, &Pool::new(threads)?, working_set_bytes, repeat, watch)
    })
}

#[pyfunction]
#[pyo3(signature = (threads, repeat, isa=None))]
pub fn peak_flops(
    py: Python,
    threads: usize,
    repeat: usize,
    isa: Option<&str>,
) -> PyResult<BTreeMap<&'static str, Vec<f64>>> {
    let peaks =
        watched(py, None, |watch| ceilings::peak_flops(Isa::select(isa)?, &Pool::new(threads)?, repeat, watch))?;
    Ok(peaks.into_iter().map(|(kind, samples)| (kind.name(), samples)).collect())
}

#[pyfunction]
pub fn write_bandwidth(py: Python, working_set_bytes: usize, repeat: usize) -> PyResult<Vec<f64>> {
    watched(py, None, |watch| ceilings::write_bandwidth(forced_isa()?, working_set_bytes, repeat, watch))
}

#[pyfunction]
pub fn lap_seconds() -> f64 {
    timing::lap_seconds()
}
