//! Gives products of 8-bit floats the kind that this GPU's fragments hold.
//!
//! Files have E4M3, and gfx942 multiplies a kind with no negative zero. In that, the same bits stand for half as much, but for
//! two codes.

use std::any::Any;
use std::ops::Range;

use ketch_ir::{Binary, Compare, DType, Derivation, Graph, Node, Result, Tensor, Value};

use crate::settings::{Libraries, Precision, Settings};

const SIGN: u8 = 0x80;
/// The codes of E4M3, less their sign, that differ, with what they become: zero loses its sign, and NaN takes that code.
const RECODED: [(u8, u8); 2] = [(0, 0), (0x7f, SIGN)];

/// The types whose products stay as they are. Others become products of float32.
pub fn multiplied_types(settings: &Settings) -> &'static [DType] {
    let is_wanted = settings.precision != Precision::F32 && settings.libraries != Libraries::Always;
    match settings.gpu.mma.and_then(|mma| mma.fp8_type).filter(|_| is_wanted) {
        Some(DType::F8E4M3Fnuz) => &[DType::F8E4M3Fnuz, DType::F8E4M3Fn],
        Some(_) => &[DType::F8E4M3Fn],
        None => &[],
    }
}

/// What to compute in place of such a product, if its operands are of the other kind.
pub fn in_own_kind(graph: &mut Graph, node: &Node, inputs: &[Value], settings: &Settings) -> Result<Option<Value>> {
    if settings.mma().fp8_type == Some(graph.dtype(inputs[0])) {
        return Ok(None);
    }
    let halves = [halved(graph, inputs[0])?, halved(graph, inputs[1])?];
    let quarter = graph.push(node.op.clone(), &halves, node.ty.clone())?;
    let four = graph.scalar_like(quarter, 4.0);
    graph.binary(Binary::Mul, quarter, four).map(Some)
}

fn halved(graph: &mut Graph, codes: Value) -> Result<Value> {
    if let Some(weights) = graph.as_constant(codes) {
        let weights = Tensor::deferred(DType::F8E4M3Fnuz, weights.shape(), Halved(weights.clone()))?;
        return Ok(graph.constant(weights));
    }
    let mut bits = graph.bitcast(codes, DType::U8)?;
    let mask = graph.scalar_like(bits, (!SIGN).into());
    let size = graph.binary(Binary::And, bits, mask)?;
    for (old, new) in RECODED {
        let [old, new] = [old, new].map(|code| graph.scalar_like(bits, code.into()));
        let differs = graph.compare(Compare::Equal, size, old)?;
        bits = graph.select(differs, new, bits)?;
    }
    graph.bitcast(bits, DType::F8E4M3Fnuz)
}

/// The same for weights.
#[derive(PartialEq)]
struct Halved(Tensor);

impl Derivation for Halved {
    fn slice(&self, ranges: &[Range<usize>]) -> Result<Tensor> {
        let recoded = |&code: &u8| RECODED.iter().find(|pair| pair.0 == code & !SIGN).map_or(code, |pair| pair.1);
        let part = self.0.slice(ranges)?;
        Tensor::from_bytes(DType::F8E4M3Fnuz, part.shape(), &part.bytes().iter().map(recoded).collect::<Vec<_>>())
    }

    fn rearranges(&self) -> Option<&[Tensor]> {
        None
    }

    fn steps(&self) -> usize {
        1 + self.0.derivation().map_or(0, Derivation::steps)
    }

    fn is_same(&self, other: &dyn Derivation) -> bool {
        (other as &dyn Any).downcast_ref() == Some(self)
    }
}
