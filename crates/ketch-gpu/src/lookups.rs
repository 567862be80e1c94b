//! Turns a long way from one byte to another into a table.
//!
//! A quantised file rounds after every operator, so an activation such as SiLU is some thirty instructions from its operand's
//! code to its result's. There are only 256 codes. The reference computes the table, so it has the model's own rounding.

use std::borrow::Cow;
use std::collections::HashMap;

use ketch_cpu::reference::evaluate;
use ketch_ir::{Binary, DType, Graph, Op, Result, Shape, Tensor, TensorType, Unary, Value};
use ketch_opt::{Matching, Rewriter, without_dead_code};

use crate::fuse::is_elementwise;

const CODES: usize = 256;
/// In nodes of plain arithmetic: what a load from a table costs, and what an exponential or a division does.
const LOOKUP_COST: usize = 6;
const CURVE_COST: usize = 6;

/// A value in which each element depends on nothing but the same element of some bytes.
#[derive(Clone)]
struct Function {
    codes: Value,
    /// Its element for each of the 256 patterns of bits.
    table: Tensor,
    /// Of the longest way from those bytes.
    cost: usize,
}

fn is_code(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8) || dtype.is_fp8()
}

fn cost_of(op: &Op) -> usize {
    match op {
        Op::Unary(Unary::Neg | Unary::Abs) => 1,
        Op::Unary(_) | Op::Binary(Binary::Div | Binary::Pow) => CURVE_COST,
        Op::Quantize { .. } | Op::Dequantize { .. } => 2,
        _ => 1,
    }
}

struct Tabulation<'a> {
    graph: &'a Graph,
    functions: HashMap<Value, Function>,
}

impl Tabulation<'_> {
    /// Bytes that are no function of others are one of themselves.
    fn operand(&self, value: Value) -> Option<Function> {
        let dtype = self.graph.dtype(value);
        let itself = || Tensor::from_bytes(dtype, &[CODES], &Vec::from_iter(0..=u8::MAX)).ok();
        let known = self.functions.get(&value).cloned();
        known.or_else(|| Some(Function { codes: value, table: is_code(dtype).then(itself)??, cost: 0 }))
    }

    fn function(&self, value: Value) -> Result<Option<Function>> {
        let (graph, node) = (self.graph, &self.graph[value]);
        let number = |input: Value| graph.stored(input).filter(|tensor| tensor.len() == 1);
        let varying = node.inputs.iter().filter(|&&input| number(input).is_none());
        let whole = varying.map(|&input| self.operand(input).filter(|_| *graph.shape(input) == node.ty.shape));
        let Some(operands) = is_elementwise(&node.op).then(|| whole.collect::<Option<Vec<_>>>()).flatten() else {
            return Ok(None);
        };
        let Some(codes) = operands.first().map(|first| first.codes) else { return Ok(None) };
        if operands.iter().any(|operand| operand.codes != codes) {
            return Ok(None);
        }
        let (mut tables, mut arguments) = (operands.iter().map(|operand| operand.table.clone()), Vec::new());
        for &input in &node.inputs {
            arguments.extend(match number(input) {
                Some(one) => Some(Tensor::from_bytes(one.dtype(), &[CODES], &one.computed()?.bytes().repeat(CODES))?),
                None => tables.next(),
            });
        }
        let ty = TensorType::new(node.ty.dtype, Shape::of(&[CODES]));
        let table = evaluate(&node.op, &arguments.iter().collect::<Vec<_>>(), &ty)?;
        let cost = cost_of(&node.op) + operands.iter().map(|operand| operand.cost).max().unwrap_or(0);
        Ok(Some(Function { codes, table, cost }))
    }
}

/// Takes a graph whose quantisation has not been spelled out.
pub fn tabulate(old: &Graph) -> Result<Cow<'_, Graph>> {
    let mut tabulation = Tabulation { graph: old, functions: HashMap::new() };
    let mut lookups = HashMap::new();
    for value in old.values() {
        let Some(function) = tabulation.function(value)? else { continue };
        if is_code(old.dtype(value)) && function.cost > LOOKUP_COST {
            lookups.insert(value, (function.codes, Op::Lookup(Tensor::new(&[CODES], function.table.bytes())?)));
        }
        tabulation.functions.insert(value, function);
    }
    if lookups.is_empty() {
        return Ok(Cow::Borrowed(old));
    }
    let replaced = Rewriter::new(old).copy_with(|r, value| {
        let lookup = |(codes, op): (Value, Op)| r.emit(op, &[r.copy_of(codes)], old[value].ty.clone());
        lookups.remove(&value).map(lookup).transpose()
    })?;
    without_dead_code(&replaced).map(Cow::Owned)
}
