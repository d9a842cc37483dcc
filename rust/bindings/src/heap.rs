//! Counts what the engine allocates, so that a cache's size and a policy's peak are measured and not worked out.

use peak_alloc::PeakAlloc;
use pyo3::prelude::*;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

#[pyfunction]
pub fn heap_bytes() -> (usize, usize) {
    (HEAP.current_usage(), HEAP.peak_usage())
}

#[pyfunction]
pub fn reset_heap_peak() {
    HEAP.reset_peak_usage();
}
