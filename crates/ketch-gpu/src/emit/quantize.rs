//! Fused code for quantising to bytes and back, with the functions of `quantize.cuh` and `fp8.cuh`, and for tables of
//! bytes. The zero point of an 8-bit float is zero here.

use ketch_ir::{Binary, DType, Op, Tensor, Value};

use super::fused::Fused;
use super::scalar::stored_type;
use super::tree::{Expr, ExprKind, Raised};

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
        let free = self.call("raised".to_owned(), vec![x], DType::F32);
        let clamping = format!("within_codes<{}, {is_finite}>", stored_type(dtype));
        let clamped = self.call(clamping, vec![free.clone(), wide_zero.clone()], DType::F32);
        let code = self.call(format!("code_of<{}>", stored_type(dtype)), vec![clamped.clone(), zero], dtype);
        Expr { raised: Some(Raised { free, clamped, zero: wide_zero }.into()), ..code }
    }

    /// A code that has just been made as a float, since `store_pack` clamps as it converts. Anything else stays as it is.
    pub(super) fn unclamped(&mut self, expr: Expr) -> Expr {
        match expr.raised {
            Some(raised) => self.call("unclamped_code".to_owned(), vec![raised.free, raised.zero], DType::F32),
            None => expr,
        }
    }

    /// A node that looks each code up in a table. Prefetching that would cost far more than it saves, since every warp's request
    /// goes to the same two lines of L2.
    pub(super) fn lookup(&mut self, value: Value, table: &Tensor, code: Expr) -> Expr {
        let pointer = self.kernel.table(value, table);
        self.named(Expr::new(ExprKind::Lookup(pointer, code.into()), self.memory().graph.dtype(value)))
    }

    /// A node that dequantises 8-bit floats, or bytes whose zero point is a byte too.
    pub(super) fn dequantize(&mut self, value: Value, code: Expr, zero: Expr, scale: Expr) -> Expr {
        let difference = if code.dtype.is_fp8() {
            self.convert(code, DType::F32)
        } else {
            let mut operands = code.raised.clone().map_or(vec![code], |raised| vec![raised.clamped, raised.zero]);
            operands.push(self.convert(zero, DType::F32));
            self.call("difference".to_owned(), operands, DType::F32)
        };
        let arithmetic = self.memory().fusion.numerics.arithmetic(value);
        self.apply(Op::Binary(Binary::Mul), vec![difference, scale], DType::F32, arithmetic)
    }
}
