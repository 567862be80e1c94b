//! Fused code for quantising to bytes and back, with the functions of `quantize.cuh` and `fp8.cuh`. The zero point of an
//! 8-bit float is zero here.

use ketch_ir::{Binary, DType, Op, Value};

use super::fused::Fused;
use super::scalar::stored_type;
use super::tree::{Expr, ExprKind};

impl Fused<'_, '_, '_> {
    fn call(&mut self, function: String, operands: Vec<Expr>, dtype: DType) -> Expr {
        self.named(Expr::new(ExprKind::Call(function, operands), dtype))
    }

    /// A node that quantises with no scale.
    pub(super) fn quantize(&mut self, value: Value, x: Expr, zero: Expr) -> Expr {
        let (graph, numerics) = (self.memory().graph, &self.memory().fusion.numerics);
        let (dtype, is_finite) = (graph.dtype(value), numerics.is_finite(graph[value].inputs[0]));
        if let (true, Op::Quantize { saturates, .. }) = (dtype.is_fp8(), &graph[value].op) {
            return self.call(format!("{dtype:?}::encode<{saturates}>"), vec![x], dtype);
        }
        let wide_zero = self.convert(zero.clone(), DType::F32);
        let rounding = format!("raised_difference<{}, {is_finite}>", stored_type(dtype));
        let raised = self.call(rounding, vec![x, wide_zero.clone()], DType::F32);
        let code = self.call(format!("code_of<{}>", stored_type(dtype)), vec![raised.clone(), zero], dtype);
        Expr { raised: Some([raised, wide_zero].into()), ..code }
    }

    /// A node that dequantises 8-bit floats, or bytes whose zero point is a byte too.
    pub(super) fn dequantize(&mut self, value: Value, code: Expr, zero: Expr, scale: Expr) -> Expr {
        let difference = if code.dtype.is_fp8() {
            self.convert(code, DType::F32)
        } else {
            let mut operands = code.raised.clone().map_or(vec![code], |raised| raised.to_vec());
            operands.push(self.convert(zero, DType::F32));
            self.call("difference".to_owned(), operands, DType::F32)
        };
        let arithmetic = self.memory().fusion.numerics.arithmetic(value);
        self.apply(Op::Binary(Binary::Mul), vec![difference, scale], DType::F32, arithmetic)
    }
}
