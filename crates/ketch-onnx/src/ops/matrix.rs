//! Matrix products.

use ketch_ir::DType;

use super::Rule::{self, One};
use crate::Result;
use crate::builder::Term;
use crate::call::Call;

pub(super) const RULES: &[(&str, Rule)] =
    &[("Gemm", One(gemm)), ("MatMul", One(|c| matmul(c.input(0)?, c.input(1)?, c.input(0)?.dtype())))];

/// As NumPy's: a vector on the left is a row, one on the right is a column, and the result lacks that axis.
pub(super) fn matmul<'a>(a: Term<'a>, b: Term<'a>, dtype: DType) -> Result<Term<'a>> {
    let (is_row, is_column) = (a.rank() == 1, b.rank() == 1);
    let a = if is_row { a.unsqueeze(0)? } else { a };
    let product = a.matmul(if is_column { b.unsqueeze(1)? } else { b }, dtype)?;
    let rows = product.rank() - 2;
    let product = if is_column { product.squeeze(rows + 1)? } else { product };
    if is_row { product.squeeze(rows) } else { Ok(product) }
}

fn gemm<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let matrix = |position, flag| c.input(position)?.transpose(if c.flag(flag, false)? { &[1, 0] } else { &[0, 1] });
    let (a, b) = (matrix(0, "transA")?, matrix(1, "transB")?);
    let product = a.matmul(b, a.dtype())?.scaled(c.float_or("alpha", 1.0)?)?;
    match (c.optional(2), c.float_or("beta", 1.0)?) {
        (Some(bias), beta) if beta != 0.0 => product.add(bias.scaled(beta)?.broadcast(&product.shape())?),
        _ => Ok(product),
    }
}
