//! What can go wrong, in words that name the cause and the remedy.

use std::path::PathBuf;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Can't read {path}: {source}. Check that the file is there, whole and readable.")]
    Io { path: PathBuf, source: std::io::Error },
    #[error("{path} is cut off: it is shorter than its header says. Download or copy it again.")]
    CutOff { path: PathBuf },
    #[error("{path} is not a sound weights file: {fault}. Download or convert it again.")]
    Malformed { path: PathBuf, fault: String },
    #[error("{path} lacks the tensor {name}. Check that the config and all weight files belong to one model.")]
    MissingTensor { path: PathBuf, name: String },
    #[error(
        "The tensor {name} in {path} has shape {found:?}, but the config asks for {expected:?}. \
         Check that the config and the weights belong to one model."
    )]
    Shape { path: PathBuf, name: String, found: Vec<usize>, expected: Vec<usize> },
    #[error("The tensor {name} in {path} has type {found}, and the native engine runs only {supported}.")]
    UnsupportedType { path: PathBuf, name: String, found: String, supported: String },
    #[error("The model's config is not usable: {0}. Correct it, or download the model again.")]
    Spec(String),
    #[error(
        "The system refused {bytes} bytes of memory. Close other programs, or use a smaller model, batch or context."
    )]
    OutOfMemory { bytes: usize },
    #[error(
        "The model's values are not finite, from {place} on. Its weights are damaged, or its keys or values overflow \
         the 16-bit cache: `infer-prof check` compares it with transformers."
    )]
    NonFinite { place: String },
    /// A bad argument. The text is the whole message.
    #[error("{0}")]
    Input(String),
    #[error("Interrupted.")]
    Interrupted,
}

impl Error {
    /// Every layer's output is checked, so logits that are not finite began after the last.
    pub fn non_finite_logits() -> Self {
        Self::NonFinite { place: "the head".into() }
    }
}
