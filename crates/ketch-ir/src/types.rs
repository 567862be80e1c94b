//! Shapes and tensor types.

use std::{fmt, ops};

use crate::{DType, Dim};

/// The size of each axis, outermost first.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Shape(pub Vec<Dim>);

impl Shape {
    /// A shape that never varies.
    pub fn of(sizes: &[usize]) -> Self {
        sizes.iter().copied().collect()
    }

    /// The number of elements.
    pub fn count(&self) -> Dim {
        self.iter().product()
    }

    /// The present sizes, with nothing assumed.
    pub fn hints(&self) -> Vec<usize> {
        self.iter().map(|dim| dim.hint().max(0) as usize).collect()
    }

    /// Whether the sizes are equal. The answer is assumed from now on.
    pub fn equals(&self, other: &[Dim]) -> bool {
        self.len() == other.len() && self.iter().zip(other).all(|(a, b)| a.equals(b))
    }

    /// This shape with another size on one axis.
    pub fn with(&self, axis: usize, size: impl Into<Dim>) -> Self {
        let size = size.into();
        self.iter().enumerate().map(|(position, dim)| if position == axis { &size } else { dim }).collect()
    }
}

impl ops::Deref for Shape {
    type Target = Vec<Dim>;

    fn deref(&self) -> &Vec<Dim> {
        &self.0
    }
}

impl ops::DerefMut for Shape {
    fn deref_mut(&mut self) -> &mut Vec<Dim> {
        &mut self.0
    }
}

impl<T: Into<Dim>> FromIterator<T> for Shape {
    fn from_iter<I: IntoIterator<Item = T>>(sizes: I) -> Self {
        Self(sizes.into_iter().map(Into::into).collect())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", self.iter().map(Dim::to_string).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An element type and a shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// The element type.
    pub dtype: DType,
    /// The shape.
    pub shape: Shape,
}

impl TensorType {
    /// Pairs the two.
    pub fn new(dtype: DType, shape: Shape) -> Self {
        Self { dtype, shape }
    }

    /// The present size in bytes, stored densely.
    pub fn bytes(&self) -> usize {
        (self.shape.count() * self.dtype.bytes()).hint().max(0) as usize
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}
