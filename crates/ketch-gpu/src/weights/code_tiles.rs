//! Lays 4-bit codes, and their scales and zero points, out as `codes.cuh` reads them.

use std::ops::Range;

use ketch_ir::{DType, Result, Tensor};

use super::k_tiles::{BAND, shuffled_column};

/// The columns in a strip, as in `codes.cuh`.
pub const STRIP: usize = 16;
/// The bytes of each of those in a tile.
pub(super) const TILE_BYTES: usize = 32;
const BLOCK_BYTES: usize = 16;

/// The column of a band that a quad of lanes has in one of a strip's halves. `CodeLane::row` is the twin of the row.
fn column_of(strip: usize, quad: usize, half: usize) -> usize {
    shuffled_column(strip * STRIP + half * 8 + quad % 2 * 4 + quad / 2)
}

/// For each strip and quad of a band, its two columns.
fn quads() -> impl Iterator<Item = [usize; 2]> {
    (0..BAND / STRIP).flat_map(|strip| (0..8).map(move |quad| [0, 1].map(|half| column_of(strip, quad, half))))
}

/// Eight codes in order become those at even places, and then those at odd ones. One mask then takes out two neighbours.
fn deinterleaved(word: u32) -> u32 {
    let gathered = |codes: u32| {
        let pairs = (codes | codes >> 4) & 0x00ff_00ff;
        (pairs | pairs >> 8) & 0xffff
    };
    gathered(word & 0x0f0f_0f0f) | gathered(word >> 4 & 0x0f0f_0f0f) << 16
}

/// Some cells of a matrix, each of so many rows of a band, with zeros past its edges. Each column's rows are neighbours.
fn by_column<T: bytemuck::Pod>(
    matrix: &Tensor,
    cells: &[Range<usize>],
    cell_rows: usize,
    convert: impl Fn(Tensor) -> Result<Tensor>,
) -> Result<Vec<T>> {
    let (rows, columns) = (cells[1].len() * cell_rows, cells[0].len() * BAND);
    let within =
        |cells: &Range<usize>, size: usize, axis: usize| cells.start * size..matrix.shape()[axis].min(cells.end * size);
    let part =
        convert(matrix.slice(&[within(&cells[1], cell_rows, 0), within(&cells[0], BAND, 1)])?)?.transposed(&[1, 0])?;
    let (mut padded, length) = (vec![T::zeroed(); rows * columns], part.shape()[1]);
    let given = bytemuck::cast_slice(part.bytes()).chunks(length);
    padded.chunks_mut(rows).zip(given).for_each(|(to, from)| to[..length].copy_from_slice(from));
    Ok(padded)
}

/// Some tiles of some bands, from bytes as `[K / 2, N]`.
pub(super) fn pack_codes(bytes: &Tensor, is_signed: bool, cells: &[Range<usize>]) -> Result<Tensor> {
    let (columns, length) = (by_column::<u8>(bytes, cells, TILE_BYTES, Ok)?, cells[1].len() * TILE_BYTES);
    let (sign_bits, mut words) = (if is_signed { 0x8888_8888 } else { 0 }, Vec::with_capacity(columns.len() / 4));
    for (band, tile) in columns.chunks(BAND * length).flat_map(|band| (0..cells[1].len()).map(move |tile| (band, tile)))
    {
        for (pair, lane) in quads().flat_map(|pair| (0..4).map(move |lane| (pair, lane))) {
            for (block, column) in [0, 1].into_iter().flat_map(|block| pair.map(|column| (block, column))) {
                let four = &band[column * length + tile * TILE_BYTES + block * BLOCK_BYTES + 4 * lane..][..4];
                words.push(deinterleaved(bytemuck::pod_read_unaligned(four)) ^ sign_bits);
            }
        }
    }
    Tensor::from_bytes(DType::U8, &[columns.len()], bytemuck::cast_slice(&words))
}

/// Some groups of some bands, from scales or zero points as `[blocks, N]`. A group is the blocks of a tile, or one longer block.
pub(super) fn pack_parameters<T: bytemuck::Pod>(
    parameters: &Tensor,
    dtype: DType,
    blocks: usize,
    cells: &[Range<usize>],
) -> Result<Tensor> {
    let columns = by_column::<T>(parameters, cells, blocks, |part| super::converted(part, dtype))?;
    let (length, mut packed) = (cells[1].len() * blocks, Vec::with_capacity(columns.len()));
    for (band, group) in
        columns.chunks(BAND * length).flat_map(|band| (0..cells[1].len()).map(move |group| (band, group)))
    {
        for (pair, block) in quads().flat_map(|pair| (0..blocks).map(move |block| (pair, block))) {
            packed.extend(pair.map(|column| band[column * length + group * blocks + block]));
        }
    }
    Tensor::from_bytes(dtype, &[packed.len()], bytemuck::cast_slice(&packed))
}
