//! The header of a safetensors file.

use safetensors::{SafeTensorError, SafeTensors};

use super::checkpoint::{Entry, Fault, Header};

const LENGTH_BYTES: usize = 8;

pub(super) fn parse(file: &[u8]) -> Result<Header, Fault> {
    let (header_bytes, header) = SafeTensors::read_metadata(file).map_err(|error| match error {
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => Fault::CutOff,
        SafeTensorError::HeaderTooLarge => Fault::Malformed("it starts as neither safetensors nor GGUF".into()),
        other => Fault::Malformed(other.to_string()),
    })?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let offset = (LENGTH_BYTES + header_bytes + info.data_offsets.0) as u64;
        (name, Entry { type_name: info.dtype.to_string(), shape: info.shape.clone(), offset })
    });
    Ok(Header { metadata: Vec::new(), tensors: tensors.collect() })
}
