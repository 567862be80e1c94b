//! The rules, by subject.

pub mod affine;
pub mod attention;
mod broadcasts;
pub mod codes;
pub mod concat;
pub mod constants;
mod elementwise;
mod gather;
pub mod masks;
pub mod norms;
mod products;
mod requantize;
mod scatter;
mod views;

use ketch_ir::Graph;

use crate::rewriter::{Rewriter, Rule};

/// A rewriter with the exact rules, which fold constants and remove what does nothing.
pub fn simplifier(old: &Graph) -> Rewriter<'_> {
    Rewriter::new(old).with_rules(EXACT)
}

/// The first that matches wins.
const EXACT: &[Rule] = &[
    views::changes_nothing,
    constants::compress,
    broadcasts::view_first,
    broadcasts::elementwise_first,
    constants::fold,
    views::chain,
    views::transpose_of_ones,
    views::around_function,
    elementwise::constant_second,
    elementwise::neutral_operand,
    elementwise::square,
    elementwise::select,
    elementwise::double_negation,
    elementwise::cast_of_widening,
    codes::unbroadcast_parameters,
    codes::without_zero_point,
    codes::pack_weights,
    requantize::round_trip,
    requantize::before_moves,
    requantize::before_slices,
    concat::drop_empty,
    concat::join_slices,
    concat::slice_of_part,
    gather::unbroadcast_indices,
    gather::as_view,
    scatter::as_selection,
    products::shared_matrix,
    products::dense_weights,
    products::absorb_padding,
    products::drop_idle_taps,
    attention::idle_mask,
];
