//! `infer_prof._core`: converts values, releases the GIL and maps errors. `_core.pyi` documents it.

mod call;
mod checkpoint;
mod decode;
mod engine;
mod machine;
mod records;

#[pyo3::pymodule]
mod _core {
    #[pymodule_export]
    use crate::checkpoint::Checkpoint;
    #[pymodule_export]
    use crate::decode::{Decoder, Session};
    #[pymodule_export]
    use crate::engine::Engine;
    #[pymodule_export]
    use crate::machine::{kernel_sets, lap_seconds, peak_flops, read_bandwidth};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const COMMIT: Option<&str> = option_env!("INFER_PROF_COMMIT");
}
