//! Identities of elementwise work that hold for every value, signed zeros and NaN included.

use ketch_ir::{Binary, DType, Node, Op, Unary};

use crate::matching::{Matching, require};
use crate::rewriter::{Rewriter, Rewritten};

/// c + x = x + c, so that other patterns need look only one way.
pub fn constant_second(r: &mut Rewriter, node: &Node) -> Rewritten {
    use Binary::{Add, And, Max, Min, Mul, Or, Xor};
    require!(let (Op::Binary(Add | Mul | Max | Min | And | Or | Xor), &[a, b]) = (&node.op, &node.inputs[..]));
    require!(r.stored(a).is_some() && r.stored(b).is_none());
    r.with_inputs(node, &[b, a]).map(Some)
}

/// x * 1 = x and the like; x * 0 = 0 for integers.
pub fn neutral_operand(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let (&Op::Binary(binary), &[x, constant]) = (&node.op, &node.inputs[..]));
    require!(let Some(c) = r.scalar(constant));
    let (float, boolean) = (node.ty.dtype.is_float(), node.ty.dtype == DType::Bool);
    // Adding zero turns -0 into 0, but a product's sums start from 0 and so are never -0.
    let has_one_zero = !float || r.channel_axis(x).is_some();
    Ok(match (binary, c) {
        (Binary::Mul | Binary::Div | Binary::Pow, 1.0) => Some(x),
        (Binary::Add, 0.0) if has_one_zero || c.is_sign_negative() => Some(x),
        (Binary::Sub, 0.0) if has_one_zero || c.is_sign_positive() => Some(x),
        (Binary::Or | Binary::Xor | Binary::ShiftLeft | Binary::ShiftRight, 0.0) => Some(x),
        (Binary::Max, f64::NEG_INFINITY) | (Binary::Min, f64::INFINITY) => Some(x),
        (Binary::And, 1.0) if boolean => Some(x),
        (Binary::Or, 1.0) if boolean => Some(constant),
        (Binary::Mul | Binary::And, 0.0) if !float => Some(constant),
        _ => None,
    })
}

/// x ^ 2 = x * x
pub fn square(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(node.op == Op::Binary(Binary::Pow) && r.scalar(node.inputs[1]) == Some(2.0));
    r.binary(Binary::Mul, node.inputs[0], node.inputs[0]).map(Some)
}

/// select(true, a, b) = a, select(c, a, a) = a and select(not c, a, b) = select(c, b, a)
pub fn select(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let (Op::Select, &[condition, a, b]) = (&node.op, &node.inputs[..]));
    if let Some(truth) = r.scalar(condition).or((a == b).then_some(1.0)) {
        return Ok(Some(if truth == 0.0 { b } else { a }));
    }
    require!(let Some([opposite]) = r.operands(condition, &Op::Unary(Unary::Not)));
    r.with_inputs(node, &[opposite, b, a]).map(Some)
}

/// -(-x) = x and not(not x) = x
pub fn double_negation(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(matches!(node.op, Op::Unary(Unary::Neg | Unary::Not)));
    Ok(r.operands(node.inputs[0], &node.op).map(|[x]| x))
}

/// cast(cast(x)) = cast(x), if x is a boolean or an integer that the first cast only widens.
pub fn cast_of_widening(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(node.op == Op::Cast);
    require!(let Some([x]) = r.operands(node.inputs[0], &Op::Cast));
    let (from, via) = (r.dtype(x), r.dtype(node.inputs[0]));
    let widens = via.bytes() > from.bytes() && (via.is_signed() || !from.is_signed());
    require!(from == DType::Bool || (from.is_integer() && via.is_integer() && widens));
    r.with_inputs(node, &[x]).map(Some)
}
