//! The decode loop.

use std::collections::BTreeMap;

use infer_prof_core::Result;
use infer_prof_core::decode::{self, DraftCounts, Settings};
use infer_prof_core::model::{Model, Workspace};
use infer_prof_core::timing::{Lap, Stopwatch};
use numpy::{PyArray1, PyArray2, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::Ids;
use crate::engine::Engine;
use crate::records;

#[pyclass(module = "infer_prof._core")]
pub struct Decoder {
    engine: Py<Engine>,
    inner: decode::Decoder,
    #[pyo3(get, set)]
    record: bool,
    laps: Vec<Vec<Lap>>,
}

impl Decoder {
    pub fn new(engine: Py<Engine>, settings: Settings) -> Result<Self> {
        let inner = decode::Decoder::new(&engine.get().model, settings)?;
        Ok(Self { engine, inner, record: false, laps: Vec::new() })
    }

    fn run<T: Send>(
        &mut self,
        py: Python,
        work: impl FnOnce(&mut decode::Decoder, &Model, &mut Workspace, &mut Stopwatch) -> Result<T> + Send,
    ) -> PyResult<T> {
        // Steps have nearly the same laps, so this is seldom grown while the clock runs.
        let mut laps = self.record.then(|| Vec::with_capacity(self.laps.last().map_or(1024, Vec::len)));
        let result = self
            .engine
            .get()
            .run(py, laps.as_mut(), |model, space, watch| work(&mut self.inner, model, space, watch))?;
        self.laps.extend(laps);
        Ok(result)
    }
}

fn unwrapped(prompts: Vec<Ids>) -> Vec<Vec<u32>> {
    prompts.into_iter().map(|ids| ids.0).collect()
}

#[pymethods]
impl Decoder {
    fn extend(&mut self, py: Python, prompts: Vec<Ids>) -> PyResult<()> {
        self.run(py, |decoder, model, space, watch| decoder.extend(model, space, &unwrapped(prompts), watch))
    }

    fn prefill(&mut self, py: Python, prompts: Vec<Ids>) -> PyResult<Vec<u32>> {
        self.run(py, |decoder, model, space, watch| {
            decoder.prefill(model, space, &unwrapped(prompts), watch).map(Vec::from)
        })
    }

    fn step(&mut self, py: Python) -> PyResult<Vec<u32>> {
        self.run(py, |decoder, model, space, watch| decoder.step(model, space, watch).map(Vec::from))
    }

    fn logits<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let logits = self.engine.get().run(py, None, |model, space, _| Ok(self.inner.logits(model, space).to_vec()))?;
        let vocab = self.engine.get().model.spec.vocab_size;
        let rows = logits.len() / vocab;
        PyArray1::from_vec(py, logits).reshape([rows, vocab])
    }

    #[getter]
    fn done(&self) -> bool {
        self.inner.is_done()
    }

    #[getter]
    fn complete(&self) -> Option<bool> {
        self.inner.is_complete()
    }

    #[getter]
    fn budget_overrides(&self) -> usize {
        self.inner.budget_overrides
    }

    #[getter]
    fn draft_counts(&self) -> BTreeMap<&'static str, usize> {
        let DraftCounts { passes, passes_with_draft, drafted, accepted, emitted } = self.inner.counts;
        BTreeMap::from([
            ("passes", passes),
            ("passes_with_draft", passes_with_draft),
            ("drafted", drafted),
            ("accepted", accepted),
            ("emitted", emitted),
        ])
    }

    fn take_laps<'py>(&mut self, py: Python<'py>) -> PyResult<Vec<Vec<Bound<'py, PyDict>>>> {
        self.laps.drain(..).map(|laps| laps.iter().map(|lap| records::lap(py, lap)).collect()).collect()
    }

    #[getter]
    fn kv_bytes(&self) -> usize {
        self.inner.sequences.kv_bytes()
    }
}
