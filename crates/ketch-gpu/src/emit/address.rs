//! Finds where a value's elements lie, looking through the nodes that only move data.

use ketch_ir::{DType, Graph, Op, PadMode, Tensor, Value};

use super::builder::KernelBuilder;
use super::tree::{Address, ChunkAddress, Piece, any_varies};
use crate::index::views::operand_coordinates;
use crate::index::{Index, Within};
use crate::memory::{Location, Place};
use crate::weights::{Packing, chunk_of};

/// An operand of a concatenation or padding: where an element lies in it, and when it does.
pub struct Part {
    pub value: Value,
    pub at: Vec<Index>,
    pub conditions: Vec<Within>,
}

/// The operands of a concatenation or constant padding that may hold its element at `at`.
pub fn parts(graph: &Graph, value: Value, at: &[Index]) -> Vec<Part> {
    let part = |value: Value, at: Vec<Index>, axes: &[usize]| {
        let conditions =
            axes.iter().filter_map(|&axis| Within::unless_sure(&at[axis], &graph.shape(value)[axis])).collect();
        Part { value, at, conditions }
    };
    let node = &graph[value];
    let mut parts = Vec::new();
    match &node.op {
        &Op::Concat(axis) => {
            let mut at = at.to_vec();
            for &input in &node.inputs {
                parts.push(part(input, at.clone(), &[axis]));
                at[axis] = at[axis].clone() - &graph.shape(input)[axis];
            }
        }
        Op::Pad { before, .. } => {
            let input = node.inputs[0];
            let grown: Vec<_> = (0..at.len()).filter(|&axis| graph.shape(input)[axis] != node.ty.shape[axis]).collect();
            parts.push(part(input, at.iter().zip(before).map(|(at, before)| at.clone() - before).collect(), &grown));
        }
        _ => {}
    }
    parts.retain(|part| !part.conditions.iter().any(Within::is_impossible));
    parts
}

impl KernelBuilder<'_, '_> {
    /// Where the element at `at` lies, if the value is in memory.
    pub fn locate(&mut self, value: Value, at: &[Index]) -> Option<Location> {
        match self.copies.iter().find(|(copied, _)| *copied == value) {
            Some((_, place)) => Some(self.memory.locate_in(place, at)),
            None => self.memory.locate(value, at),
        }
    }

    /// Where a constant's element lies, in a copy of type `dtype` in which the vector that `at` describes is a run.
    pub fn constant(&mut self, value: Value, tensor: &Tensor, at: &[Index], dtype: DType) -> Location {
        let Some(inner) = at.iter().position(|index| index.run_start().is_some_and(|(_, repeats)| repeats > 1)) else {
            return self.memory.locate_constant(value, tensor, at, dtype);
        };
        let buffer = self.memory.constant(value, tensor, Packing::Dense { dtype, inner }).buffer;
        self.memory.locate_in(&Place { buffer, dtype, shape: self.memory.graph.shape(value).clone(), inner }, at)
    }

    /// Everywhere that the element may lie, or `None` if it must be computed. The first piece that holds has it,
    /// and where none does it is zero.
    fn pieces(&mut self, value: Value, at: &[Index], conditions: &[Within]) -> Option<Vec<Piece>> {
        if let Some(location) = self.locate(value, at) {
            return Some(vec![Piece { conditions: conditions.to_vec(), location }]);
        }
        let graph = self.memory.graph;
        let node = &graph[value];
        match node.op {
            _ if node.op.is_view() => self.pieces(node.inputs[0], &operand_coordinates(graph, value, at), conditions),
            Op::Concat(_) | Op::Pad { mode: PadMode::Constant, .. } => {
                let mut pieces = Vec::new();
                for part in parts(graph, value, at) {
                    pieces.extend(self.pieces(part.value, &part.at, &[conditions, &part.conditions].concat())?);
                }
                if let Op::Pad { .. } = node.op {
                    let fill = graph.as_constant(node.inputs[1])?;
                    if fill.bytes().iter().any(|&byte| byte != 0) {
                        pieces
                            .push(Piece { conditions: conditions.to_vec(), location: self.padding(value, fill, at)? });
                    }
                }
                Some(pieces)
            }
            _ => None,
        }
    }

    /// A place among many copies of a padding's constant. Spreading the reads keeps them from queueing for one line.
    fn padding(&mut self, padded: Value, fill: &Tensor, at: &[Index]) -> Option<Location> {
        const COUNT: usize = 1 << 14;
        let (graph, dtype) = (self.memory.graph, fill.dtype());
        let region = self.memory.constant(graph[padded].inputs[1], fill, Packing::Repeated { dtype, count: COUNT });
        let inner = at.iter().position(|index| index.vector_start().is_some())?;
        let place = Place { buffer: region.buffer, dtype, shape: graph.shape(padded).clone(), inner };
        let location = self.memory.locate_in(&place, at);
        Some(Location { offset: location.offset.remainder(&COUNT.into()), ..location })
    }

    /// The pieces of a vector of `dtype` that can be copied as one aligned chunk, with each one's first offset.
    pub fn chunks(&mut self, value: Value, at: &[Index], conditions: &[Within], dtype: DType) -> Option<Vec<Piece>> {
        as_chunks(self.pieces(value, at, conditions)?, dtype, 1)
    }

    /// The same for what a transform takes, which may be a constant, and whose elements may each serve several neighbours.
    pub fn raw_chunks(
        &mut self,
        value: Value,
        at: &[Index],
        conditions: &[Within],
        dtype: DType,
        repeats: usize,
    ) -> Option<Vec<Piece>> {
        let pieces = match self.memory.graph.as_constant(value) {
            // Asking for a constant's place makes a copy in that layout, so first see that one would serve.
            Some(_) if !at.iter().any(|index| index.run_start().is_some_and(|run| run.1 == repeats)) => return None,
            Some(tensor) => {
                vec![Piece { conditions: conditions.to_vec(), location: self.constant(value, tensor, at, dtype) }]
            }
            None => self.pieces(value, at, conditions)?,
        };
        as_chunks(pieces, dtype, repeats)
    }

    /// The function that finds a chunk among its pieces.
    pub fn chunk_address(&mut self, coordinates: &[&'static str], pieces: &[Piece]) -> ChunkAddress {
        let choice = |Piece { conditions, location }: &Piece| {
            let pointer = self.read(location.region, location.dtype);
            (conditions.clone(), Address { pointer, offset: location.offset.clone() })
        };
        ChunkAddress { coordinates: coordinates.to_vec(), choices: pieces.iter().map(choice).collect() }
    }
}

fn as_chunks(pieces: Vec<Piece>, dtype: DType, repeats: usize) -> Option<Vec<Piece>> {
    let width = chunk_of(dtype);
    let chunk = |mut piece: Piece| {
        piece.location.offset = piece.location.offset.run_start().filter(|run| run.1 == repeats)?.0;
        let is_aligned = piece.location.dtype == dtype && piece.location.offset.alignment(width) == width;
        (is_aligned && !any_varies(&piece.conditions)).then_some(piece)
    };
    pieces.into_iter().map(chunk).collect::<Option<Vec<_>>>().filter(|chunks| !chunks.is_empty())
}
