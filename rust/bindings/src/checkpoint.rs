//! A model's weight files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use infer_prof_core::Error;
use infer_prof_core::weights::gguf::Value;
use infer_prof_core::weights::{self, Format};
use numpy::{IntoPyArray, PyArray1};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::call::raise;

#[pyclass(frozen, module = "infer_prof._core")]
pub struct Checkpoint(pub weights::Checkpoint);

fn to_python(py: Python, value: &Value) -> PyResult<Py<PyAny>> {
    match value {
        Value::Unsigned(number) => number.into_py_any(py),
        Value::Signed(number) => number.into_py_any(py),
        Value::Float(number) => number.into_py_any(py),
        Value::Bool(flag) => flag.into_py_any(py),
        Value::Text(text) => text.into_py_any(py),
        Value::Array(items) => {
            items.iter().map(|item| to_python(py, item)).collect::<PyResult<Vec<_>>>()?.into_py_any(py)
        }
    }
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python, paths: Vec<PathBuf>) -> PyResult<Self> {
        py.detach(|| weights::Checkpoint::open(&paths)).map(Self).map_err(raise)
    }

    #[staticmethod]
    fn of_headers(py: Python, starts: Vec<(PathBuf, PyBackedBytes)>) -> PyResult<Option<Self>> {
        let starts: Vec<_> = starts.iter().map(|(name, start)| (name.clone(), &**start)).collect();
        match py.detach(|| weights::Checkpoint::of_headers(&starts)) {
            Err(Error::CutOff { .. }) => Ok(None),
            result => result.map(|checkpoint| Some(Self(checkpoint))).map_err(raise),
        }
    }

    #[getter]
    fn file_count(&self) -> usize {
        self.0.file_count
    }

    #[getter]
    fn format(&self) -> &'static str {
        match self.0.format {
            Format::Safetensors => "safetensors",
            Format::Gguf => "gguf",
        }
    }

    fn metadata(&self, py: Python) -> PyResult<BTreeMap<&str, Py<PyAny>>> {
        self.0.metadata.iter().map(|(key, value)| Ok((key.as_str(), to_python(py, value)?))).collect()
    }

    fn tensors(&self) -> BTreeMap<&str, (&str, Vec<usize>)> {
        self.0.entries().map(|(name, entry)| (name, (entry.type_name.as_str(), entry.shape.clone()))).collect()
    }

    #[pyo3(signature = (name, first_row=0, rows=None))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        first_row: usize,
        rows: Option<usize>,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let values = py.detach(|| {
            let tensor = self.0.tensor(name, None)?;
            let rows = rows.unwrap_or(tensor.rows.saturating_sub(first_row));
            if first_row.saturating_add(rows) > tensor.rows {
                return Err(Error::Input(format!("The tensor {name} has {} rows. Ask for fewer.", tensor.rows)));
            }
            let mut values = vec![0.0; rows * tensor.cols];
            if !values.is_empty() {
                tensor.read(first_row, &mut values)?;
            }
            Ok(values)
        });
        Ok(values.map_err(raise)?.into_pyarray(py))
    }
}
