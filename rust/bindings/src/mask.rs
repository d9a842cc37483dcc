//! The automaton, on batches of numpy arrays.

use std::sync::Arc;

use infer_prof_core::decode::mask::{self, Allowed};
use infer_prof_core::kernels::Isa;
use infer_prof_core::{Error, Result};
use numpy::{IntoPyArray, PyArray1, PyArray2, PyArrayMethods, PyUntypedArrayMethods};
use numpy::{PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2};
use pyo3::prelude::*;

use crate::call::{Ids, forced_isa, raise, refuse, watched};
use crate::grammar::{Vocabulary, json};

type Ints<'py> = PyReadonlyArray1<'py, i64>;
type NewInts<'py> = Bound<'py, PyArray1<i64>>;

#[pyclass(frozen, module = "infer_prof._core")]
pub struct Automaton {
    pub inner: Arc<mask::Automaton>,
    isa: Isa,
}

impl Automaton {
    fn wrap(inner: mask::Automaton) -> Result<Self> {
        Ok(Self { inner: Arc::new(inner), isa: forced_isa()? })
    }

    /// Each row's state and remaining tokens.
    fn rows(&self, states: &Ints, remaining: &Ints) -> PyResult<Vec<(usize, usize)>> {
        let (states, remaining, count) = (states.as_slice()?, remaining.as_slice()?, self.inner.states());
        if states.len() != remaining.len() {
            let (states, remaining) = (states.len(), remaining.len());
            return refuse(format!("There are {states} states and {remaining} remaining counts. Give one each a row."));
        }
        let row = |(&state, &left): (&i64, &i64)| match (usize::try_from(state), usize::try_from(left)) {
            (Ok(state), Ok(left)) if state < count => Ok((state, left)),
            (_, Ok(_)) => {
                refuse(format!("The state {state} is out of range. Use 0 to {}, as `advance` gave.", count - 1))
            }
            _ => refuse(format!("A row can't have {left} tokens remaining. Use 0 or more.")),
        };
        states.iter().zip(remaining).map(row).collect()
    }

    fn masks<'a>(&self, states: &Ints, remaining: &Ints, stops: &'a [u32]) -> PyResult<Vec<Allowed<'a>>> {
        if stops.iter().any(|&stop| stop as usize >= self.inner.vocab_size()) {
            return refuse("A stop id is outside the vocabulary. Use the automaton's own.".into());
        }
        let rows = self.rows(states, remaining)?;
        Ok(rows.into_iter().map(|(state, left)| self.inner.allowed(state, left, stops)).collect())
    }

    fn check_logits<'py>(&self, logits: &impl PyUntypedArrayMethods<'py>, rows: usize) -> PyResult<()> {
        let (shape, expected) = (logits.shape(), [rows, self.inner.vocab_size()]);
        if shape != expected || !logits.is_c_contiguous() {
            return refuse(format!("The logits have shape {shape:?}. Give a C-contiguous array of {expected:?}."));
        }
        Ok(())
    }
}

#[pymethods]
impl Automaton {
    #[new]
    fn new(py: Python, transitions: PyReadonlyArray2<i64>, goals: Vec<i64>, vocab_size: usize) -> PyResult<Self> {
        if transitions.shape()[1] != 3 || !transitions.is_c_contiguous() {
            return refuse("Give the transitions as a C-contiguous array of (state, token, next).".into());
        }
        let transitions = transitions.as_slice()?.as_chunks().0;
        watched(py, None, |_| Self::wrap(mask::Automaton::from_transitions(transitions, &goals, vocab_size)?))
    }

    #[staticmethod]
    fn from_regex(py: Python, regex: &str, vocabulary: &Vocabulary) -> PyResult<Self> {
        py.detach(|| Self::wrap(infer_prof_grammar::from_regex(regex, vocabulary.0.clone())?)).map_err(raise)
    }

    #[staticmethod]
    fn from_schema(py: Python, schema: &Bound<PyAny>, vocabulary: &Vocabulary, may_lead: bool) -> PyResult<Self> {
        let (schema, vocabulary) = (json(schema, 0)?, vocabulary.0.clone());
        py.detach(|| Self::wrap(infer_prof_grammar::from_schema(&schema, vocabulary, may_lead)?)).map_err(raise)
    }

    #[getter]
    fn vocab_size(&self) -> usize {
        self.inner.vocab_size()
    }

    #[getter]
    fn bytes(&self) -> usize {
        self.inner.bytes()
    }

    fn clear_cache(&self) {
        self.inner.clear_cache();
    }

    fn survey<'py>(&self, py: Python<'py>, most_steps: usize) -> PyResult<(NewInts<'py>, usize)> {
        let survey = watched(py, None, |watch| self.inner.survey(most_steps, watch))?;
        Ok((PyArray1::from_iter(py, survey.distances.iter().map(|each| each.map_or(-1, i64::from))), survey.edges))
    }

    fn min_budget(&self, py: Python) -> PyResult<Option<usize>> {
        py.detach(|| self.inner.distance(0)).map_err(raise)
    }

    fn reaches(&self, py: Python, states: Ints, remaining: Ints) -> PyResult<Vec<bool>> {
        let rows = self.rows(&states, &remaining)?;
        Ok(py.detach(|| rows.into_iter().map(|(state, left)| self.inner.reaches(state, left)).collect()))
    }

    fn check_budget(&self, py: Python, budget: usize) -> PyResult<()> {
        py.detach(|| self.inner.check_budget(budget)).map_err(raise)
    }

    fn apply(
        &self,
        py: Python,
        mut logits: PyReadwriteArray2<f32>,
        states: Ints,
        remaining: Ints,
        stop_ids: Ids,
    ) -> PyResult<()> {
        let masks = self.masks(&states, &remaining, &stop_ids.0)?;
        self.check_logits(&**logits, masks.len())?;
        let rows = logits.as_slice_mut()?.chunks_exact_mut(self.inner.vocab_size());
        py.detach(|| masks.iter().zip(rows).for_each(|(mask, row)| mask.apply(self.isa, row)));
        Ok(())
    }

    fn argmax<'py>(
        &self,
        py: Python<'py>,
        logits: PyReadonlyArray2<f32>,
        states: Ints,
        remaining: Ints,
        stop_ids: Ids,
    ) -> PyResult<NewInts<'py>> {
        let masks = self.masks(&states, &remaining, &stop_ids.0)?;
        self.check_logits(&*logits, masks.len())?;
        let rows = logits.as_slice()?.chunks_exact(self.inner.vocab_size());
        let best = |(mask, row): (&Allowed, _)| Ok(mask.argmax(self.isa, row)?.map_or(-1, i64::from));
        match py.detach(|| masks.iter().zip(rows).map(best).collect::<Result<Vec<_>, Error>>()) {
            Ok(tokens) => Ok(tokens.into_pyarray(py)),
            Err(_) => refuse("An allowed logit is NaN, or the best is not finite. Check what made the logits.".into()),
        }
    }

    fn look_up<'py>(&self, py: Python<'py>, states: Ints, remaining: Ints) -> PyResult<NewInts<'py>> {
        // Any stop id will do to set a goal's key apart.
        Ok(PyArray1::from_iter(py, self.masks(&states, &remaining, &[0])?.iter().map(|mask| mask.key() as i64)))
    }

    fn allowed<'py>(
        &self,
        py: Python<'py>,
        states: Ints,
        remaining: Ints,
        stop_ids: Ids,
    ) -> PyResult<Bound<'py, PyArray2<u8>>> {
        let (masks, width) = (self.masks(&states, &remaining, &stop_ids.0)?, self.inner.vocab_size().div_ceil(8));
        let mut bytes = Vec::with_capacity(masks.len() * width + 8);
        for (row, mask) in masks.iter().enumerate() {
            bytes.extend(mask.words().iter().flat_map(|word| word.to_le_bytes()));
            bytes.truncate((row + 1) * width);
        }
        bytes.into_pyarray(py).reshape([masks.len(), width])
    }

    fn advance<'py>(&self, py: Python<'py>, states: Ints, tokens: Ints, remaining: Ints) -> PyResult<NewInts<'py>> {
        let (rows, tokens) = (self.rows(&states, &remaining)?, Ids::narrow(tokens.as_slice()?)?.0);
        if tokens.len() != rows.len() {
            return refuse(format!(
                "There are {} states and {} tokens. Give one each a row.",
                rows.len(),
                tokens.len()
            ));
        }
        let next = |((state, left), token)| self.inner.advance(state, token, left).map(|state| state as i64);
        Ok(rows.into_iter().zip(tokens).map(next).collect::<Result<Vec<_>>>().map_err(raise)?.into_pyarray(py))
    }
}
