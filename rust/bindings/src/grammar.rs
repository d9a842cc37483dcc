//! What a schema or a regex is compiled from: the schema's document, and the vocabulary.

use std::sync::Arc;

use infer_prof_grammar::{self as grammar, Json, Number};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBool, PyDict, PyList, PyString};

use crate::call::refuse;

const MAX_DEPTH: usize = 256;

#[pyclass(frozen, module = "infer_prof._core")]
pub struct Vocabulary(pub Arc<grammar::Vocabulary>);

#[pymethods]
impl Vocabulary {
    #[new]
    fn new(py: Python, pieces: Vec<PyBackedBytes>) -> Self {
        let pieces = pieces.iter().map(|piece| piece[..].into()).collect();
        Self(py.detach(|| grammar::Vocabulary::new(pieces)).into())
    }
}

/// From what `json.loads` gives. Python's own text of a number keeps every digit of an integer.
pub fn json(value: &Bound<PyAny>, depth: usize) -> PyResult<Json> {
    if depth > MAX_DEPTH {
        return refuse("The schema is nested too deeply for a mask. Flatten it.".into());
    }
    Ok(if let Ok(text) = value.cast::<PyString>() {
        Json::String(text.to_str()?.into())
    } else if let Ok(object) = value.cast::<PyDict>() {
        Json::Object(
            object.iter().map(|(name, own)| Ok((name.extract()?, json(&own, depth + 1)?))).collect::<PyResult<_>>()?,
        )
    } else if let Ok(list) = value.cast::<PyList>() {
        Json::Array(list.iter().map(|item| json(&item, depth + 1)).collect::<PyResult<_>>()?)
    } else if let Ok(flag) = value.cast::<PyBool>() {
        Json::Bool(flag.is_true())
    } else if value.is_none() {
        Json::Null
    } else {
        Json::Number(Number::new(value.repr()?.to_str()?.into()))
    })
}
