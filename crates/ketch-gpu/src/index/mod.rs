//! Index arithmetic that simplifies itself, using the range of each variable.
//!
//! Views, windows and layouts all become an [`Index`]. Because it is kept as a sum of scaled terms, it shows
//! whether neighbouring lanes touch neighbouring elements, and how well aligned they are.

pub mod tables;
pub mod views;

use std::ops;
use std::rc::Rc;

use ketch_ir::{Dim, greatest_common_divisor};

/// A sum of scaled terms and a constant.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Index {
    /// Sorted, with no term twice and no scale of zero.
    terms: Vec<(Term, Dim)>,
    constant: Dim,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Term {
    /// Ranges from zero up to the size.
    Variable(Rc<str>, Kind, Dim),
    Quotient(Rc<Index>, Dim),
    Remainder(Rc<Index>, Dim),
}

/// Where a variable's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    /// A coordinate that the kernel supplies.
    Coordinate,
    /// The position within a thread's vector.
    Element,
    /// Worked out by fused code, and so unknown when loads are issued ahead.
    Computed {
        /// Whether it differs along the vector.
        varies: bool,
    },
}

/// The condition that an index is at least zero and below a size.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Within(pub Index, pub Dim);

impl Index {
    /// A variable that is at least zero and below `size`.
    pub fn variable(name: &str, kind: Kind, size: &Dim) -> Self {
        if *size == 1 { Self::from(0) } else { Self::of(Term::Variable(name.into(), kind, size.clone())) }
    }

    /// A coordinate below `size`.
    pub fn coordinate(name: &str, size: &Dim) -> Self {
        Self::variable(name, Kind::Coordinate, size)
    }

    /// A named coordinate for each of the first axes of a shape.
    pub fn coordinates(names: &[&str], shape: &[Dim]) -> Vec<Self> {
        names.iter().zip(shape).map(|(name, size)| Self::coordinate(name, size)).collect()
    }

    /// The positions of a vector of `width` elements, where `name` counts whole vectors along an axis of `size`.
    pub fn vector(name: &str, size: &Dim, width: usize) -> Self {
        Self::coordinate(name, &size.floor_div(width)) * width + Self::element(width)
    }

    /// The position within a vector of `width` elements.
    pub fn element(width: usize) -> Self {
        Self::variable("e", Kind::Element, &width.into())
    }

    fn of(term: Term) -> Self {
        Self { terms: vec![(term, Dim::fixed(1))], constant: Dim::fixed(0) }
    }

    /// The position of `coordinates` among the row-major elements of `shape`.
    pub fn ravel(coordinates: &[Self], shape: &[Dim]) -> Self {
        coordinates.iter().zip(shape).fold(Self::from(0), |flat, (at, size)| flat * size + at.clone()).rejoined()
    }

    /// The coordinates in `shape` of this row-major position.
    pub fn unravel(&self, shape: &[Dim]) -> Vec<Self> {
        let coordinate = |axis: usize| {
            let outer = self.quotient(&shape[axis + 1..].iter().product());
            // Positions outside the shape are never used, so the first axis needs no remainder.
            if shape[axis] != 1 && shape[..axis].iter().all(|size| *size == 1) {
                outer
            } else {
                outer.remainder(&shape[axis])
            }
        };
        (0..shape.len()).map(coordinate).collect()
    }

    /// The least and the greatest value.
    pub fn bounds(&self) -> (Dim, Dim) {
        self.terms.iter().fold((self.constant.clone(), self.constant.clone()), |(low, high), (term, scale)| {
            let reach = term.greatest() * scale;
            if scale.less_than(0) { (low + reach, high) } else { (low, high + reach) }
        })
    }

    fn is_surely_below(&self, size: &Dim) -> bool {
        let (low, high) = self.bounds();
        Dim::fixed(0).is_surely_at_most(low) && (high + 1).is_surely_at_most(size)
    }

    /// The quotient by a positive divisor, right wherever this index is not negative.
    pub fn quotient(&self, divisor: &Dim) -> Self {
        let (whole, rest) = self.split(divisor);
        if rest.is_surely_below(divisor) {
            return whole;
        }
        if let Some((factor, coarse, _)) = rest.coarsened(divisor) {
            return whole + coarse.quotient(&divisor.floor_div(factor));
        }
        whole
            + match rest.as_term() {
                Some(Term::Quotient(inner, first)) => inner.quotient(&(first * divisor)),
                Some(Term::Remainder(inner, size)) if size.exact_div(divisor).is_some() => {
                    inner.quotient(divisor).remainder(&size.floor_div(divisor))
                }
                _ => Self::of(Term::Quotient(rest.into(), divisor.clone())),
            }
    }

    /// What [`Index::quotient`] leaves over.
    pub fn remainder(&self, divisor: &Dim) -> Self {
        let (_, rest) = self.split(divisor);
        if rest.is_surely_below(divisor) {
            return rest;
        }
        if let Some((factor, coarse, fine)) = rest.coarsened(divisor) {
            return coarse.remainder(&divisor.floor_div(&factor)) * factor + fine;
        }
        match rest.as_term() {
            Some(Term::Remainder(inner, size)) if size.exact_div(divisor).is_some() => inner.remainder(divisor),
            _ => Self::of(Term::Remainder(rest.into(), divisor.clone())),
        }
    }

    /// `(whole, rest)` with `self = whole * unit + rest`. Kernels divide without sign, so `rest` is negative
    /// only where `self` is.
    fn split(&self, unit: &Dim) -> (Self, Self) {
        let (mut whole, mut rest) = (Self::from(0), Self::from(0));
        for (term, scale) in &self.terms {
            match scale.exact_div(unit) {
                Some(scale) => whole.terms.push((term.clone(), scale)),
                None => rest.terms.push((term.clone(), scale.clone())),
            }
        }
        let low = rest.bounds().0 + &self.constant;
        whole.constant = match low.exact_div(unit) {
            Some(units) => units,
            None if low.as_fixed().is_some() && unit.as_fixed().is_some() => low.floor_div(unit),
            None if Dim::fixed(0).is_surely_at_most(low) => Dim::fixed(0),
            None => return (Self::from(0), self.clone()),
        };
        rest.constant = &self.constant - &whole.constant * unit;
        (whole, rest)
    }

    /// `(factor, coarse, fine)` with `self = coarse * factor + fine`, where the factor divides `divisor` and
    /// `fine` is below it, and so has no effect on the quotient.
    fn coarsened(&self, divisor: &Dim) -> Option<(Dim, Self, Self)> {
        self.terms.iter().find_map(|(_, scale)| {
            let factor = match (scale.as_fixed(), divisor.as_fixed()) {
                (Some(a), Some(b)) => Dim::fixed(greatest_common_divisor(a, b)),
                _ => divisor.exact_div(scale).map(|_| scale.clone())?,
            };
            if factor == 1 || factor == *divisor || factor.less_than(1) {
                return None;
            }
            let (coarse, fine) = self.split(&factor);
            fine.is_surely_below(&factor).then_some((factor, coarse, fine))
        })
    }

    /// Undoes unravelling: `x / d * d + x % d` is `x`, and `x / d % h * d + x % d` is `x % (d * h)`.
    fn rejoined(self) -> Self {
        for (low, scale) in &self.terms {
            let Term::Remainder(x, divisor) = low else { continue };
            let quotient = x.quotient(divisor);
            for (high, _) in self.terms.iter().filter(|(_, other)| *other == scale * divisor) {
                let joined = match high {
                    _ if quotient.terms == [(high.clone(), Dim::fixed(1))] => {
                        (**x).clone() - &quotient.constant * divisor
                    }
                    Term::Remainder(inner, size) if **inner == quotient => x.remainder(&(divisor * size)),
                    _ => continue,
                };
                let others = self.terms.iter().filter(|(term, _)| term != low && term != high).cloned().collect();
                let shorter = Self { terms: others, constant: self.constant.clone() } + joined * scale;
                if shorter.weight() < self.weight() {
                    return shorter.rejoined();
                }
            }
        }
        self
    }

    /// The number of terms, at any depth.
    fn weight(&self) -> usize {
        self.terms.iter().map(|(term, _)| 1 + term.inner().map_or(0, Self::weight)).sum()
    }

    fn as_term(&self) -> Option<&Term> {
        match self.terms.as_slice() {
            [(term, scale)] if *scale == 1 && self.constant == 0 => Some(term),
            _ => None,
        }
    }

    fn mentions(&self, wanted: fn(Kind) -> bool) -> bool {
        self.terms.iter().any(|(term, _)| match term {
            Term::Variable(_, kind, _) => wanted(*kind),
            _ => term.inner().is_some_and(|inner| inner.mentions(wanted)),
        })
    }

    /// Whether it differs along a thread's vector.
    pub fn varies(&self) -> bool {
        self.mentions(|kind| matches!(kind, Kind::Element | Kind::Computed { varies: true }))
    }

    /// Whether it needs a value that fused code works out.
    pub fn is_computed(&self) -> bool {
        self.mentions(|kind| matches!(kind, Kind::Computed { .. }))
    }

    /// The vector's first position, if the others follow it one by one.
    pub fn vector_start(&self) -> Option<Self> {
        self.run_start().filter(|(_, repeats)| *repeats == 1).map(|(start, _)| start)
    }

    /// The vector's first position, and how many of its elements share each of the positions from there on.
    pub fn run_start(&self) -> Option<(Self, usize)> {
        let is_element = |term: &Term| matches!(term, Term::Variable(_, Kind::Element, _));
        let repeats = |(term, scale): &(Term, Dim)| match term {
            _ if *scale != 1 => None,
            Term::Quotient(inner, divisor) if inner.as_term().is_some_and(is_element) => divisor.as_fixed(),
            _ => is_element(term).then_some(1),
        };
        let (position, repeats) = self.terms.iter().enumerate().find_map(|(at, term)| Some((at, repeats(term)?)))?;
        let mut start = self.clone();
        start.terms.remove(position);
        (!start.varies()).then_some((start, repeats as usize))
    }

    /// Whether it depends on nothing but the position within a thread's vector.
    pub fn is_within_vector(&self) -> bool {
        self.varies() && !self.mentions(|kind| kind != Kind::Element)
    }

    /// The largest power of two, up to `most`, that always divides it.
    pub fn alignment(&self, most: usize) -> usize {
        let parts = || self.terms.iter().map(|(_, scale)| scale).chain([&self.constant]);
        (0..=most.ilog2())
            .rev()
            .map(|power| 1 << power)
            .find(|&by| parts().all(|part| part.exact_div(by).is_some()))
            .unwrap_or(1)
    }

    /// Each term's present scale and greatest value.
    pub fn strides(&self) -> impl Iterator<Item = (i64, i64)> {
        self.terms.iter().map(|(term, scale)| (scale.hint(), term.greatest().hint()))
    }

    /// C++ of type `Offset`, which is unsigned and wraps. `size` spells a dimension.
    pub fn text(&self, size: &mut dyn FnMut(&Dim) -> String) -> String {
        self.sum_text("", size)
    }

    /// The same as an `i32`. A signed sum cannot wrap, so the compiler can share one address among neighbouring loads.
    pub fn signed_text(&self, size: &mut dyn FnMut(&Dim) -> String) -> String {
        self.sum_text("(i32)", size)
    }

    pub fn constant(&self) -> &Dim {
        &self.constant
    }

    fn sum_text(&self, cast: &str, size: &mut dyn FnMut(&Dim) -> String) -> String {
        let mut parts: Vec<_> = self.terms.iter().map(|(term, scale)| (Some(term), scale)).collect();
        if self.constant != 0 || parts.is_empty() {
            parts.push((None, &self.constant));
        }
        let mut text = String::new();
        for (term, scale) in parts {
            let negative = scale.as_fixed().is_some_and(|scale| scale < 0);
            let magnitude = scale * if negative { -1 } else { 1 };
            text += match (negative, text.is_empty()) {
                // A sign in front would bind tighter than a division behind it.
                (true, true) => "0 - ",
                (true, false) => " - ",
                (false, true) => "",
                (false, false) => " + ",
            };
            text += &match term {
                Some(term) if magnitude == 1 => format!("{cast}({})", term.text(size)),
                Some(term) => format!("{cast}({}) * {cast}{}", term.text(size), size(&magnitude)),
                None => format!("{cast}{}", size(&magnitude)),
            };
        }
        text
    }
}

impl Term {
    fn inner(&self) -> Option<&Index> {
        match self {
            Self::Variable(..) => None,
            Self::Quotient(inner, _) | Self::Remainder(inner, _) => Some(inner),
        }
    }

    /// No term is negative, so this is all that its range needs.
    fn greatest(&self) -> Dim {
        match self {
            Self::Variable(_, _, size) | Self::Remainder(_, size) => size - 1,
            Self::Quotient(inner, divisor) => {
                let end = inner.bounds().1 + 1;
                end.exact_div(divisor).unwrap_or_else(|| end.ceil_div(divisor)) - 1
            }
        }
    }

    fn text(&self, size: &mut dyn FnMut(&Dim) -> String) -> String {
        match self {
            Self::Variable(name, Kind::Computed { varies: true }, _) => format!("{name}[e]"),
            Self::Variable(name, ..) => name.to_string(),
            Self::Quotient(inner, divisor) => format!("({}) / {}", inner.text(size), size(divisor)),
            Self::Remainder(inner, divisor) => format!("({}) % {}", inner.text(size), size(divisor)),
        }
    }
}

impl Within {
    /// The condition, or `None` if it always holds.
    pub fn unless_sure(index: &Index, size: &Dim) -> Option<Self> {
        if index.is_surely_below(size) {
            return None;
        }
        // Counting in whole vectors lets one test serve all of a vector's elements.
        let coarser = index.terms.iter().find_map(|(term, _)| {
            let Term::Variable(_, Kind::Element, width) = term else { return None };
            let (coarse, fine) = index.split(width);
            Some(Self(coarse, size.exact_div(width)?)).filter(|_| fine.is_surely_below(width))
        });
        Some(coarser.unwrap_or_else(|| Self(index.clone(), size.clone())))
    }

    /// Whether it can be seen never to hold.
    pub fn is_impossible(&self) -> bool {
        let (low, high) = self.0.bounds();
        high.is_surely_at_most(-1) || self.1.is_surely_at_most(low)
    }
}

impl<T: Into<Dim>> From<T> for Index {
    fn from(constant: T) -> Self {
        Self { terms: Vec::new(), constant: constant.into() }
    }
}

impl<T: Into<Index>> ops::Add<T> for Index {
    type Output = Self;

    fn add(mut self, other: T) -> Self {
        let other = other.into();
        for (term, scale) in other.terms {
            match self.terms.binary_search_by(|(known, _)| known.cmp(&term)) {
                Ok(at) => self.terms[at].1 = scale + &self.terms[at].1,
                Err(at) => self.terms.insert(at, (term, scale)),
            }
        }
        self.terms.retain(|(_, scale)| *scale != 0);
        Self { terms: self.terms, constant: self.constant + other.constant }
    }
}

impl<T: Into<Index>> ops::Sub<T> for Index {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self + other.into() * -1
    }
}

impl<T: Into<Dim>> ops::Mul<T> for Index {
    type Output = Self;

    fn mul(self, factor: T) -> Self {
        let factor = factor.into();
        let terms = self.terms.into_iter().map(|(term, scale)| (term, scale * &factor));
        Self { terms: terms.filter(|(_, scale)| *scale != 0).collect(), constant: self.constant * &factor }
    }
}

#[cfg(test)]
mod tests {
    use ketch_ir::{Scope, Shape};
    use proptest::prelude::*;

    use super::*;

    /// Computes as a kernel does, without sign.
    fn evaluate(index: &Index, variable: &dyn Fn(&str) -> u32) -> u32 {
        index.terms.iter().fold(index.constant.hint() as u32, |sum, (term, scale)| {
            let value = match term {
                Term::Variable(name, ..) => variable(name),
                Term::Quotient(inner, divisor) => evaluate(inner, variable) / divisor.hint() as u32,
                Term::Remainder(inner, divisor) => evaluate(inner, variable) % divisor.hint() as u32,
            };
            sum.wrapping_add(value.wrapping_mul(scale.hint() as u32))
        })
    }

    #[test]
    fn ravelling_undoes_unravelling() {
        let scope = Scope::default();
        let free: Shape =
            [scope.symbol("n", 2), scope.symbol("h", 5), scope.symbol("w", 7), Dim::fixed(16)].iter().collect();
        for shape in [Shape::of(&[2, 5, 7, 16]), Shape::of(&[1, 3, 1, 8]), Shape::of(&[3, 3, 3, 8]), free] {
            let flat = Index::vector("i", &shape.count(), 8);
            assert_eq!(Index::ravel(&flat.unravel(&shape), &shape), flat, "{shape}");
        }
    }

    #[test]
    fn a_slice_of_channels_stays_an_aligned_vector() {
        let mut at = Index::vector("i", &Dim::fixed(100 * 32), 8).unravel(&Shape::of(&[100, 32]));
        at[1] = at[1].clone() + 4;
        let start = Index::ravel(&at, &Shape::of(&[100, 64])).vector_start().expect("contiguous");
        assert_eq!(start.alignment(8), 4);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn simplified_indices_keep_their_values(
            sizes in [1..7i64, 1..9i64],
            steps in prop::collection::vec((-4..13i64, -4..9i64, -9..20i64, 1..13i64, 0..3), 1..4),
        ) {
            let [i, j] = [("i", sizes[0]), ("j", sizes[1])].map(|(name, size)| Index::coordinate(name, &size.into()));
            let index = steps.iter().fold(i, |index, &(scale, other, shift, divisor, kind)| {
                let (sum, divisor) = (index * scale + j.clone() * other + shift, Dim::fixed(divisor));
                let (quotient, remainder) = (sum.quotient(&divisor), sum.remainder(&divisor));
                match kind {
                    0 => quotient,
                    1 => remainder,
                    _ => Index::ravel(&[quotient, remainder], &[1.into(), divisor]),
                }
            });
            let (low, high) = index.bounds();
            for (i, j) in (0..sizes[0]).flat_map(|i| (0..sizes[1]).map(move |j| (i, j))) {
                let expected = steps.iter().try_fold(i, |index, &(scale, other, shift, divisor, kind)| {
                    let sum = index * scale + j * other + shift;
                    (sum >= 0).then(|| [sum / divisor, sum % divisor, sum][kind as usize])
                });
                if let Some(expected) = expected {
                    prop_assert_eq!(i64::from(evaluate(&index, &|name| if name == "i" { i } else { j } as u32)), expected);
                    prop_assert!((low.hint()..=high.hint()).contains(&expected));
                }
            }
        }
    }
}
