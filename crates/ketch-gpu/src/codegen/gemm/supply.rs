//! The ways in which an operand can reach a pipelined kernel's K tiles.

use ketch_ir::{DType, Value};

use super::codes::CodesConfig;
use super::config::OperandConfig;
use super::raw::Raw;
use super::{COORDINATES, Gemm, Side};
use crate::codegen::{Codegen, vector_width};
use crate::codes::Codes;
use crate::emit::{Enumerator, KernelBuilder, Nested, Piece, Type};
use crate::index::Index;
use crate::memory::Place;
use crate::plan::{Matrix, Region};
use crate::weights::{KTileOrder, Packing, chunk_of};

/// Loads and arithmetic that take about as long as one more small kernel.
const KERNEL_WORTH_OF_WORK: f64 = 3e6;

/// How an operand reaches shared memory.
#[derive(Clone)]
pub enum Supply {
    /// From weights that are laid out as K tiles already.
    Packed,
    /// From 4-bit codes, which the producers unpack.
    Codes,
    /// By asynchronous copies from these places.
    Copied(Vec<Piece>),
    /// By asynchronous copies of what it is computed from. The arithmetic follows, on the fragments.
    Transformed(Raw),
    /// Through registers, with the arithmetic on the way.
    Computed,
    /// From a copy that an earlier kernel has yet to make.
    Materialized,
}

/// `Supply` in `gemm/k_tiles.cuh`.
#[derive(Debug)]
enum Mover {
    Packed,
    Codes,
    Tma,
    Copied,
    Computed,
}

impl Gemm<'_> {
    /// The vectors in which operands are computed.
    pub(super) fn k_width(&self, element: DType) -> usize {
        vector_width(&self.k_run(), chunk_of(element))
    }
}

impl Codegen<'_> {
    /// The supplies that are worth timing. There is one that needs no transform, and it is the first.
    pub(super) fn supplies(
        &mut self,
        gemm: &Gemm<'_>,
        side: Side,
        element: DType,
        copies: &[(Value, Place)],
    ) -> Vec<Supply> {
        if side == Side::B && self.graph.as_constant(gemm.b).is_some() {
            return vec![if Codes::of(self.graph, gemm.value).is_some() { Supply::Codes } else { Supply::Packed }];
        }
        if let Some(copied) = self.copied(gemm, side, element, copies) {
            return vec![copied];
        }
        if gemm.halo.is_some() {
            return vec![Supply::Computed, Supply::Materialized];
        } else if !copies.is_empty() {
            return vec![Supply::Computed];
        }
        let plain =
            if self.is_worth_materializing(gemm, side, element) { Supply::Materialized } else { Supply::Computed };
        // Where copies go through registers anyway, the arithmetic is best done there, once for the whole block.
        let raw = self.memory.settings.gpu.has_async_copy.then(|| self.raw(gemm, side, element)).flatten();
        [plain].into_iter().chain(raw.map(Supply::Transformed)).collect()
    }

    fn copied(&mut self, gemm: &Gemm<'_>, side: Side, element: DType, copies: &[(Value, Place)]) -> Option<Supply> {
        let fits_chunks = gemm.k_width(element) == chunk_of(element);
        let (at, inside) = fits_chunks.then(|| gemm.vector_at(side, chunk_of(element)))?;
        self.kernel(copies).chunks(gemm.operand(side).0, &at, &inside, element).map(Supply::Copied)
    }

    /// Weighs storing an operand first against computing it again for each tile and tap that reads it.
    fn is_worth_materializing(&self, gemm: &Gemm<'_>, side: Side, element: DType) -> bool {
        let ((value, inner), width) = (gemm.operand(side), gemm.k_width(element));
        let (lines, others) = if side == Side::A { (&gemm.m, &gemm.n) } else { (&gemm.n, &gemm.m) };
        let reads = (&gemm.batch * lines * &gemm.k * others.ceil_div(64)).hint() as f64;
        let (cost, elements) =
            (self.memory.fusion.costs[value.index()] as f64, self.graph.shape(value).count().hint() as f64);
        let vector_gain = (width as f64).sqrt();
        let in_place = reads * if self.memory.inner_axis(value) == inner { cost / vector_gain } else { cost };
        let from_copy = if width == chunk_of(element) { 0.0 } else { reads / vector_gain };
        in_place > KERNEL_WORTH_OF_WORK + elements * (cost + 1.0) + from_copy
    }

    /// The time of the kernel that would materialize an operand.
    pub(super) fn materializing_microseconds(&self, gemm: &Gemm<'_>, side: Side, element: DType) -> f64 {
        let (value, inner) = gemm.operand(side);
        let bytes = self.graph.shape(value).count().hint() as usize * 2 * element.bytes();
        let is_made = self.copies.contains_key(&(value, element, inner));
        if is_made { 0.0 } else { self.memory.settings.streaming_microseconds(bytes as f64) }
    }

    /// Adds the step that copies an operand, and gives the supply from that copy.
    pub(super) fn materialized(&mut self, gemm: &Gemm<'_>, side: Side, element: DType) -> (Supply, (Value, Place)) {
        let (value, inner) = gemm.operand(side);
        let copy = self.materialize(value, element, inner);
        (self.copied(gemm, side, element, std::slice::from_ref(&copy)).unwrap_or(Supply::Computed), copy)
    }
}

impl Supply {
    pub fn raw(&self) -> Option<&Raw> {
        if let Self::Transformed(raw) = self { Some(raw) } else { None }
    }

    fn pieces(&self) -> Option<&[Piece]> {
        match self {
            Self::Copied(pieces) | Self::Transformed(Raw { pieces, .. }) => Some(pieces),
            _ => None,
        }
    }

    /// A as TMA could fetch it: copied from one place, with K contiguous and its rows evenly spaced.
    pub fn matrix(&self, gemm: &Gemm<'_>) -> Option<(Region, Matrix)> {
        let fills_boxes = self.raw().is_none_or(|raw| raw.repeats == 1 && raw.cost.row_bytes >= 128);
        let fills_boxes = fills_boxes && gemm.halo.is_none();
        let [Piece { conditions, location }] = self.pieces().filter(|_| fills_boxes)? else { return None };
        let (chunk, k) = (chunk_of(location.dtype), gemm.k.as_fixed()?);
        let row_start = location.offset.clone() - Index::coordinate("vector", &gemm.k.floor_div(chunk)) * chunk;
        let (first, (stride, _)) = (row_start.bounds().0.as_fixed()?, row_start.strides().next()?);
        let is_even = row_start == Index::coordinate("line", &gemm.m) * stride + first;
        (conditions.is_empty() && is_even && first >= 0 && stride >= k).then(|| {
            let [offset, row_bytes, stride] = [first, k, stride].map(|count| count as usize * location.dtype.bytes());
            let (buffer, rows) = (location.region.buffer, gemm.m.clone());
            (location.region, Matrix { buffer, offset, rows, row_bytes, stride })
        })
    }

    /// The operand's configuration. Weights are packed in `order`. With `tma`, which has the rows of a box, TMA does the copying.
    pub fn config(
        &self,
        kernel: &mut KernelBuilder<'_, '_>,
        (gemm, side, element): (&Gemm<'_>, Side, DType),
        order: KTileOrder,
        tma: Option<(Region, Matrix, usize)>,
    ) -> OperandConfig {
        let constant = gemm.weights().filter(|_| matches!(self, Self::Packed));
        let weights = constant.map(|tensor| {
            let packing = Packing::KTiles { dtype: element, order, matrix: gemm.weight_matrix() };
            let region = kernel.memory.constant(gemm.b, tensor, packing);
            kernel.read(region, element)
        });
        let map = tma.map(|(region, matrix, box_rows)| kernel.read_by_tma(region, matrix, box_rows));
        let chunk = self.pieces().filter(|_| map.is_none()).map(|pieces| kernel.chunk_address(&COORDINATES, pieces));
        let codes = matches!(self, Self::Codes).then(|| CodesConfig::of(kernel, &[gemm.value])).flatten().map(Nested);
        let mover = match (&weights, &map, &chunk) {
            _ if codes.is_some() => Mover::Codes,
            (Some(_), ..) => Mover::Packed,
            (_, Some(_), _) => Mover::Tma,
            (.., Some(_)) => Mover::Copied,
            _ => Mover::Computed,
        };
        let compute = matches!(mover, Mover::Computed)
            .then(|| gemm.functor(kernel, (side, element), gemm.k_width(element), None));
        OperandConfig {
            storage: Type::Stored(self.raw().map_or(element, Raw::storage)),
            element: Type::Multiplied(element),
            number: Type::Computed(gemm.number_type(element)),
            repeats: self.raw().map_or(1, |raw| raw.repeats),
            supply: Enumerator::of("Supply", mover),
            is_constant: weights.is_some()
                || codes.is_some()
                || self.raw().is_some_and(|raw| raw.pieces.iter().all(|piece| piece.location.constant)),
            weights,
            codes,
            map,
            dies: false,
            chunk,
            compute,
            transforms: self.raw().is_some(),
            // A transform makes one word of a fragment.
            transform: self.raw().map(|raw| gemm.functor(kernel, (side, element), 4 / element.bytes(), Some(raw))),
        }
    }
}
