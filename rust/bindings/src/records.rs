//! Measurements as dictionaries.

use infer_prof_core::cost::Cost;
use infer_prof_core::model::parts::Timed;
use infer_prof_core::timing::Lap;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

fn work(py: Python<'_>, cost: Cost) -> PyResult<Bound<'_, PyDict>> {
    let record = PyDict::new(py);
    record.set_item(intern!(py, "flops"), cost.flops)?;
    record.set_item(intern!(py, "bytes"), cost.bytes())?;
    record.set_item(intern!(py, "activation_bytes"), cost.activation_bytes)?;
    record.set_item(intern!(py, "kind"), PyString::intern(py, cost.kind.name()))?;
    Ok(record)
}

pub fn lap<'py>(py: Python<'py>, lap: &Lap) -> PyResult<Bound<'py, PyDict>> {
    let record = work(py, lap.cost)?;
    record.set_item(intern!(py, "layer"), lap.layer)?;
    record.set_item(intern!(py, "component"), PyString::intern(py, lap.component.name()))?;
    record.set_item(intern!(py, "rows"), lap.rows)?;
    record.set_item(intern!(py, "start_s"), lap.start.as_secs_f64())?;
    record.set_item(intern!(py, "seconds"), (lap.end - lap.start).as_secs_f64())?;
    Ok(record)
}

pub fn part(py: Python<'_>, part: Timed, threads: usize) -> PyResult<Bound<'_, PyDict>> {
    let record = work(py, part.cost)?;
    record.set_item("name", part.name)?;
    record.set_item("layer", part.layer)?;
    record.set_item("samples", part.samples)?;
    record.set_item("working_set_bytes", part.working_set_bytes)?;
    record.set_item("threads", threads)?;
    Ok(record)
}
