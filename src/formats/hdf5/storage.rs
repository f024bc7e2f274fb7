//! What the way a dataset is stored means for reading it.

use rust_hdf5::format::messages::filter as filters;
use rust_hdf5::{DatatypeMessage, H5Dataset};

use crate::dataset::Readable;

/// The filters that only rearrange or check bytes.
const PLAIN_FILTERS: [u16; 2] = [filters::FILTER_SHUFFLE, filters::FILTER_FLETCHER32];
/// The other filters that the library can undo.
const COMPRESSORS: [u16; 13] = [
    filters::FILTER_DEFLATE,
    filters::FILTER_SZIP,
    filters::FILTER_NBIT,
    filters::FILTER_SCALEOFFSET,
    filters::FILTER_BZIP2,
    filters::FILTER_LZF,
    filters::FILTER_BLOSC,
    filters::FILTER_BLOSC2,
    filters::FILTER_LZ4,
    filters::FILTER_BSHUF,
    filters::FILTER_ZSTD,
    filters::FILTER_BITGROOM,
    filters::FILTER_BITROUND,
];
/// What was never written reads as a fill value and takes no room, so a tiny file can claim any
/// size. This much is believed of any dataset.
const UNBACKED_BYTES: u64 = 256 << 20;
/// A chunk is decompressed whole, so its own size is bounded too.
const CHUNK_RATIO: u64 = 16;
/// The least that a written chunk takes of a file: its address in the index.
const CHUNK_ADDRESS_BYTES: u64 = 8;

/// Whether a dataset in a file of `file_bytes` can be decoded, and has the size that it claims.
pub(super) fn judge(dataset: &H5Dataset, file_bytes: u64) -> rust_hdf5::Result<Readable<()>> {
    let mut ids: Vec<_> = dataset.filters()?.iter().map(|filter| filter.id).collect();
    ids.retain(|id| !PLAIN_FILTERS.contains(id));
    if let Some(&id) = ids.iter().find(|id| !COMPRESSORS.contains(id)) {
        let name = match id {
            filters::FILTER_ZFP => " (ZFP)",
            filters::FILTER_JPEG => " (JPEG)",
            _ => "",
        };
        return Ok(Err(format!(
            "it needs the HDF5 filter {id}{name}, which is not built in; write it again with gzip"
        )));
    }
    let element = dataset.element_size() as u64;
    let size = |shape: &[u64]| shape.iter().fold(element, |n, &axis| n.saturating_mul(axis));
    let (shape, believed) = (dataset.shape()?, file_bytes.max(UNBACKED_BYTES));
    let chunk = dataset.chunk_dims().filter(|chunk| !chunk.contains(&0));
    // Compression has no bound that holds for every filter. It explains any size whose chunks
    // are there, which the last one stands for.
    let is_compressed = |chunk: &Vec<u64>| {
        let last: Vec<_> =
            shape.iter().zip(chunk).map(|(n, each)| n.saturating_sub(1) / each).collect();
        let index = last.iter().fold(CHUNK_ADDRESS_BYTES, |n, &at| n.saturating_mul(at + 1));
        !ids.is_empty()
            && index <= file_bytes
            && size(chunk) <= believed.saturating_mul(CHUNK_RATIO)
            && dataset.read_chunk_raw_at(&last).is_ok()
    };
    let largest = size(&shape).max(chunk.as_deref().map_or(0, size));
    if largest <= believed || chunk.as_ref().is_some_and(is_compressed) {
        return Ok(Ok(()));
    }
    Ok(Err(format!(
        "it claims the shape {shape:?}, which a file of {file_bytes} bytes cannot hold, so a part \
         of it was never written; cut it to the rows that were"
    )))
}

/// Gives strings of a fixed width the padding that NumPy's have, as h5py does.
pub(super) fn pad_with_zeros(strings: &mut [u8], datatype: &DatatypeMessage) {
    const NULL_TERMINATED: u8 = 0;
    const SPACE_PADDED: u8 = 2;
    let &DatatypeMessage::FixedString { size: size @ 1.., padding, .. } = datatype else { return };
    for string in strings.chunks_exact_mut(size as usize) {
        let end = match padding {
            NULL_TERMINATED => string.iter().position(|&byte| byte == 0).unwrap_or(string.len()),
            SPACE_PADDED => string.iter().rposition(|&byte| byte != b' ').map_or(0, |at| at + 1),
            _ => return,
        };
        string[end..].fill(0);
    }
}
