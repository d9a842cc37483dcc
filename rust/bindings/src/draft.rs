//! N-gram drafts for a batch.

use infer_prof_core::Result;
use infer_prof_core::decode::draft::{Batch, Search, Text};
use numpy::{PyReadonlyArray1, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::call::{forced_isa, raise, refuse, watched};

#[pyclass(module = "infer_prof._core")]
pub struct NgramBatch(Batch);

fn named(search: &str) -> PyResult<Search> {
    match search {
        "plain" => Ok(Search::Plain),
        "simd" => forced_isa().map(Search::Simd).map_err(raise),
        "index" => Ok(Search::Index),
        _ => refuse(format!("Unknown search {search:?}. Choose from plain, simd, index.")),
    }
}

#[pymethods]
impl NgramBatch {
    #[new]
    fn new(
        prompts: Vec<PyReadonlyArray1<u32>>,
        generated: Vec<PyReadonlyArray1<u32>>,
        max_ngram: usize,
        caps: Vec<usize>,
        reserved: Vec<usize>,
    ) -> PyResult<Self> {
        if [generated.len(), caps.len(), reserved.len()] != [prompts.len(); 3] {
            return refuse("The lists differ in length. Give one item of each for every row.".into());
        }
        let tokens = |array: &PyReadonlyArray1<u32>| array.as_array().to_vec();
        let texts = prompts.iter().zip(&generated).map(|(a, b)| Text::new(tokens(a), tokens(b), max_ngram));
        let texts = texts.collect::<Result<_>>().map_err(raise)?;
        Ok(Self(Batch::new(texts, caps, reserved.into_iter().fold(0, usize::saturating_add))))
    }

    fn draft(&mut self, py: Python, search: &str, budget: Option<usize>) -> PyResult<Vec<Vec<u32>>> {
        let search = named(search)?;
        Ok(py.detach(|| self.0.draft(search, budget).to_vec()))
    }

    fn build_index(&mut self, py: Python) -> f64 {
        py.detach(|| self.0.rebuild_index())
    }

    #[getter]
    fn index_bytes(&self) -> usize {
        self.0.index_bytes()
    }

    fn time(&mut self, py: Python, search: &str, budget: Option<usize>, repeat: usize) -> PyResult<Vec<f64>> {
        let search = named(search)?;
        watched(py, None, |watch| self.0.time(search, budget, repeat, watch))
    }

    fn time_appending(
        &mut self,
        py: Python,
        search: &str,
        budget: Option<usize>,
        tokens: PyReadonlyArray2<u32>,
    ) -> PyResult<Vec<f64>> {
        let (search, rows) = (named(search)?, self.0.rows());
        if rows == 0 || tokens.shape()[1] != rows || !tokens.is_c_contiguous() {
            return refuse(format!("Give the tokens as a C-contiguous array of [steps, {rows}]."));
        }
        let steps = tokens.as_slice()?.chunks_exact(rows);
        watched(py, None, |watch| {
            self.0.draft(search, budget);
            steps.map(|step| watch.poll().map(|()| self.0.timed(step, search, budget))).collect()
        })
    }
}
