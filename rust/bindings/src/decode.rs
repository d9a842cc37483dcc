//! Sessions and the decode loop.

use std::sync::Mutex;

use infer_prof_core::decode::{self, CHUNK_TOKENS, Feed, Sampling, Sequences};
use infer_prof_core::model::{Model, Wanted, Workspace};
use infer_prof_core::timing::{Lap, Stopwatch};
use infer_prof_core::{Error, Result};
use numpy::{IntoPyArray, PyArray1, PyArray2, PyArray3, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::{lock, raise};
use crate::engine::Engine;
use crate::records;

/// Token ids. One that no vocabulary holds is the user's mistake, and not an `OverflowError`.
struct Ids(Vec<u32>);

impl FromPyObject<'_, '_> for Ids {
    type Error = PyErr;

    fn extract(ids: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let narrow = |id: i64| {
            u32::try_from(id).map_err(|_| {
                raise(Error::Input(format!(
                    "The token id {id} is outside the model's vocabulary. Use ids from `encode`."
                )))
            })
        };
        ids.extract::<Vec<i64>>()?.into_iter().map(narrow).collect::<PyResult<_>>().map(Self)
    }
}

#[pyclass(frozen, module = "infer_prof._core")]
pub struct Session {
    engine: Py<Engine>,
    sequences: Mutex<Sequences>,
}

impl Session {
    pub fn new(engine: Py<Engine>) -> Result<Self> {
        let sequences = Mutex::new(Sequences::new(&engine.get().model, 1)?);
        Ok(Self { engine, sequences })
    }

    fn logits<'py>(&self, py: Python<'py>, feed: Feed) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let mut logits = Vec::new();
        self.engine.get().run(py, None, |model, space, watch| {
            lock(&self.sequences).feed(model, space, feed, watch, |rows| logits.extend_from_slice(rows))
        })?;
        Ok(logits.into_pyarray(py))
    }
}

type States<'py> = (Bound<'py, PyArray3<f32>>, Bound<'py, PyArray2<f32>>);

#[pymethods]
impl Session {
    #[pyo3(signature = (ids, chunk=None))]
    fn feed<'py>(&self, py: Python<'py>, ids: Ids, chunk: Option<usize>) -> PyResult<Bound<'py, PyArray1<f32>>> {
        self.logits(py, Feed { chunk: chunk.unwrap_or(CHUNK_TOKENS), ..Feed::new(&ids.0, Wanted::Last) })
    }

    #[pyo3(signature = (ids, chunk=None))]
    fn feed_all<'py>(&self, py: Python<'py>, ids: Ids, chunk: Option<usize>) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let feed = Feed { chunk: chunk.unwrap_or(CHUNK_TOKENS), ..Feed::new(&ids.0, Wanted::All) };
        self.logits(py, feed)?.reshape([ids.0.len(), self.engine.get().model.spec.vocab_size])
    }

    fn feed_states<'py>(&self, py: Python<'py>, ids: Ids) -> PyResult<States<'py>> {
        let (spec, count, mut states) = (&self.engine.get().model.spec, ids.0.len(), Vec::new());
        let logits =
            self.logits(py, Feed { chunk: count, states: Some(&mut states), ..Feed::new(&ids.0, Wanted::All) })?;
        let states = states.into_pyarray(py).reshape([spec.layers.len() + 1, count, spec.hidden_size])?;
        Ok((states, logits.reshape([count, spec.vocab_size])?))
    }

    #[getter]
    fn position(&self, py: Python) -> usize {
        py.detach(|| lock(&self.sequences).position(0))
    }

    #[getter]
    fn kv_bytes(&self, py: Python) -> usize {
        py.detach(|| lock(&self.sequences).kv_bytes())
    }
}

#[pyclass(module = "infer_prof._core")]
pub struct Decoder {
    engine: Py<Engine>,
    inner: decode::Decoder,
    #[pyo3(get, set)]
    record: bool,
    laps: Vec<Vec<Lap>>,
}

impl Decoder {
    pub fn new(engine: Py<Engine>, batch: usize, sampling: Sampling) -> Result<Self> {
        let inner = decode::Decoder::new(&engine.get().model, batch, sampling)?;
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

    fn logits<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let logits = self.inner.logits();
        PyArray1::from_slice(py, logits).reshape([logits.count(), logits.width()])
    }

    fn take_laps<'py>(&mut self, py: Python<'py>) -> PyResult<Vec<Vec<Bound<'py, PyDict>>>> {
        self.laps.drain(..).map(|laps| laps.iter().map(|lap| records::lap(py, lap)).collect()).collect()
    }

    #[getter]
    fn kv_bytes(&self) -> usize {
        self.inner.sequences.kv_bytes()
    }
}
