//! Matrix products.

use ketch_ir::DType;

use super::Rule::{self, One};
use crate::Result;
use crate::call::Call;
use crate::term::Term;

pub(super) const RULES: &[(&str, Rule)] = &[
    ("Gemm", One(gemm)),
    ("GroupedMatMul", One(grouped_matmul)),
    ("MatMul", One(|c| matmul(c.input(0)?, c.input(1)?, c.input(0)?.dtype()))),
];

/// As NumPy's: a vector on the left is a row, one on the right is a column, and the result lacks that axis.
pub(super) fn matmul<'a>(a: Term<'a>, b: Term<'a>, dtype: DType) -> Result<Term<'a>> {
    let (is_row, is_column) = (a.rank() == 1, b.rank() == 1);
    let a = if is_row { a.unsqueeze(0)? } else { a };
    let product = a.matmul(if is_column { b.unsqueeze(1)? } else { b }, dtype)?;
    let rows = product.rank() - 2;
    let product = if is_column { product.squeeze(rows + 1)? } else { product };
    if is_row { product.squeeze(rows) } else { Ok(product) }
}

fn transposed_if<'a>(c: &Call<'a>, flag: &str, x: Term<'a>) -> Result<Term<'a>> {
    if c.flag(flag, false)? && x.rank() >= 2 { x.move_axis(x.rank() - 1, x.rank() - 2) } else { Ok(x) }
}

fn gemm<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let (a, b) = (transposed_if(c, "transA", c.input(0)?)?, transposed_if(c, "transB", c.input(1)?)?);
    b.dims::<2>()?;
    let product = matmul(a, b, a.dtype())?.scaled(c.float_or("alpha", 1.0)?)?;
    match (c.optional(2), c.float_or("beta", 1.0)?) {
        (Some(bias), beta) if beta != 0.0 => product.add(bias.scaled(beta)?.broadcast(&product.shape())?),
        _ => Ok(product),
    }
}

/// Multiplies each row by the matrices that its indices choose.
fn grouped_matmul<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let (x, groups) = (c.input(0)?, c.input(2)?);
    let chosen = transposed_if(c, "transB", c.input(1)?)?.take(0, groups)?;
    let product = x.unsqueeze(1)?.unsqueeze(1)?.matmul(chosen, x.dtype())?.squeeze(2)?;
    product.add_optional(c.optional(3).map(|bias| bias.take(0, groups)).transpose()?)
}
