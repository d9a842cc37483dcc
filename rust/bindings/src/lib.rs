//! `infer_prof._core`: converts values, releases the GIL and maps errors. `_core.pyi` documents it.

mod call;
mod checkpoint;
mod decoder;
mod draft;
mod engine;
mod grammar;
mod heap;
mod machine;
mod mask;
mod plan;
mod records;
mod session;
mod turns;
mod types;

#[pyo3::pymodule]
mod _core {
    #[pymodule_export]
    use crate::checkpoint::Checkpoint;
    #[pymodule_export]
    use crate::decoder::Decoder;
    #[pymodule_export]
    use crate::draft::NgramBatch;
    #[pymodule_export]
    use crate::engine::Engine;
    #[pymodule_export]
    use crate::grammar::Vocabulary;
    #[pymodule_export]
    use crate::heap::{heap_bytes, reset_heap_peak};
    #[pymodule_export]
    use crate::machine::{kernel_sets, lap_seconds, memory_bandwidth, peak_flops, read_bandwidth, write_bandwidth};
    #[pymodule_export]
    use crate::mask::Automaton;
    #[pymodule_export]
    use crate::plan::Plan;
    #[pymodule_export]
    use crate::session::{Session, check_kv_policy, kv_policies};
    #[pymodule_export]
    use crate::types::{file_types, weight_types};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const COMMIT: Option<&str> = option_env!("INFER_PROF_COMMIT");
}
