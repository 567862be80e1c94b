//! Fused code as data: typed expressions, the statements that name and store them, and the C++ structs that hold those.

use std::ops::Range;

use ketch_ir::{Binary, DType, Dim, Op, PadMode, Tensor};

use super::arguments::{Fault, Pointer};
use crate::fuse::precision::Arithmetic;
use crate::index::{Index, Within};
use crate::memory::Location;

/// The element number `e` of a thread's vector.
#[derive(Clone, Debug)]
pub struct Expr {
    pub(super) kind: ExprKind,
    /// The type that the graph gives it. Registers hold 16-bit floats as float32.
    pub(super) dtype: DType,
    /// Whether it is zero where the conditions under which it was asked for fail.
    pub(super) is_zero_outside: bool,
    /// Whether it is known to be a number that 16 bits have held, so that narrowing it needs no watch.
    pub(super) is_narrow: bool,
    /// If it has just been quantised, what it was made of.
    pub(super) raised: Option<Box<Raised>>,
}

/// The floats on the way to a code. `quantize.cuh` has the terms.
#[derive(Clone, Debug)]
pub struct Raised {
    /// The raised difference from the zero point, before and after it is kept to the codes' range.
    pub free: Expr,
    pub clamped: Expr,
    pub zero: Expr,
}

#[derive(Clone, Debug)]
pub enum ExprKind {
    /// A tensor's one element.
    Literal(Tensor),
    /// The element of a small tensor at a position that depends only on `e`, which the compiler folds to a literal.
    Table(Tensor, Index),
    /// A size that the launch supplies.
    Size(Dim),
    /// An index as a number.
    Position(Index),
    /// What an earlier statement has named.
    Local(Local),
    /// One of the `values` that the kernel passes in: every `step`th, counted from `first`.
    Given { first: usize, step: usize },
    /// One of the `raw` elements that the kernel passes in, each of which serves so many neighbours.
    Raw { repeats: usize },
    /// An elementwise primitive.
    Apply(Op, Vec<Expr>, Arithmetic),
    /// The byte of a table in memory that another byte chooses.
    Lookup(Pointer, Box<Expr>),
    /// One of the kernels' functions.
    Call(String, Vec<Expr>),
    /// A float32 rounded to a 16-bit type.
    Rounded(Box<Expr>, DType),
    /// The first where all the conditions hold, and the second elsewhere.
    Choose(Vec<Within>, Box<[Expr; 2]>),
}

/// A variable, or a field that a load fills.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    pub number: usize,
    pub holding: Holding,
}

/// How a [`Local`] holds a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    /// One number for all elements.
    Uniform,
    /// An array.
    Each,
    /// These two are the same, still in the type that they have in memory.
    LoadedUniform,
    LoadedEach,
    /// A `Pack`, loaded `alignment` elements at a time. Each element serves `repeats` neighbours, as a byte of two
    /// 4-bit codes does.
    Packed {
        alignment: usize,
        repeats: usize,
    },
}

impl Local {
    pub fn name(self) -> String {
        format!("t{}", self.number)
    }
}

impl Expr {
    pub(super) fn new(kind: ExprKind, dtype: DType) -> Self {
        Self { kind, dtype, is_zero_outside: false, is_narrow: false, raised: None }
    }

    /// A tensor's one element, for the whole vector.
    pub fn literal(tensor: &Tensor) -> Self {
        let is_narrow = tensor.bytes().iter().all(|&byte| byte == 0);
        Self { is_narrow, ..Self::new(ExprKind::Literal(tensor.clone()), tensor.dtype()) }
    }

    /// Whether it may differ along the vector.
    pub(super) fn varies(&self) -> bool {
        match &self.kind {
            ExprKind::Literal(_) | ExprKind::Size(_) => false,
            ExprKind::Table(..) | ExprKind::Given { .. } | ExprKind::Raw { .. } => true,
            ExprKind::Position(index) => index.varies(),
            ExprKind::Local(local) => !matches!(local.holding, Holding::Uniform | Holding::LoadedUniform),
            ExprKind::Apply(_, operands, _) | ExprKind::Call(_, operands) => operands.iter().any(Self::varies),
            ExprKind::Rounded(operand, _) | ExprKind::Lookup(_, operand) => operand.varies(),
            ExprKind::Choose(conditions, choices) => any_varies(conditions) || choices.iter().any(Self::varies),
        }
    }
}

pub fn any_varies(conditions: &[Within]) -> bool {
    conditions.iter().any(|within| within.0.varies())
}

/// An element in memory, or the first of a vector.
#[derive(Clone, Debug)]
pub struct Address {
    pub pointer: Pointer,
    pub offset: Index,
}

/// A coordinate that is worked out while the kernel runs.
#[derive(Clone, Debug)]
pub enum ComputedIndex {
    /// An index from the model's data. It is a fault if that is out of range where the conditions hold.
    Checked { index: Expr, size: Dim, conditions: Vec<Within>, fault: Fault },
    /// A constant index, which is known to be in range.
    Known(Expr),
    /// A position in the padding, brought back inside an axis.
    Folded { mode: PadMode, at: Index, size: Dim },
}

#[derive(Clone, Debug)]
pub enum Statement {
    Let(Local, Expr),
    LetIndex(Local, ComputedIndex),
    /// Gives zeros, and reads nothing, unless the conditions hold.
    Load(Local, Address, Vec<Within>),
    /// Has the compiler work out an address now, for a load in a later phase.
    Settle(Address),
    /// Stores an array, so many elements at a time.
    StorePack(Address, Local, usize),
    /// Stores each element by itself.
    StoreEach(Address, Expr),
    /// Combines each element with what is in memory, atomically.
    Combine(Address, Binary, Expr),
    /// Fills the kernel's `values` from this position on.
    Output(usize, Expr),
    /// Shows an array to the kernel's `Peaks`, in one of its slots. The largest magnitude must lie in the range.
    Watch {
        vector: Local,
        slot: usize,
        /// Whether only its positive elements count.
        is_rectified: bool,
        marks: Pointer,
        range: Range<f32>,
    },
    /// Adds an array to the moments of its row, which only a GEMM's epilogue keeps.
    Measure(Local),
    /// Widens a pair of a range's ends to hold an array.
    Span(Pointer, Local),
}

/// The last phase of a [`Functor`], with the type and number of the `values` that it fills or takes. Each may
/// also be given the kernel's `Peaks`.
#[derive(Clone, Copy, Debug)]
pub enum Method {
    /// `evaluate(args, values)`
    Evaluate(DType, usize),
    /// `transform(args, raw, values)`, where `raw` is a `Pack` that the kernel has loaded itself
    Transform(DType, usize),
    /// `store(args, values)`
    Store(DType, usize),
    /// `run(args)`
    Run,
}

/// A C++ struct that computes a vector of a value from memory, or carries one into memory.
///
/// A kernel calls its three phases apart, so that loads are in flight long before their use.
#[derive(Clone, Debug)]
pub struct Functor {
    /// The names of `locate`'s parameters, which indices refer to.
    pub(super) coordinates: Vec<&'static str>,
    /// The elements of a vector.
    pub(super) width: usize,
    pub(super) phases: Phases,
    pub(super) method: Method,
}

#[derive(Clone, Debug, Default)]
pub struct Phases {
    /// `locate(args, coordinates...)` loads constants, and may run before the previous kernel has ended.
    pub locate: Vec<Statement>,
    /// `fetch(args)` loads activations.
    pub fetch: Vec<Statement>,
    /// The [`Method`] does the arithmetic, and the loads whose addresses need that.
    pub finish: Vec<Statement>,
}

/// A place where an element lies if the conditions hold.
#[derive(Clone, Debug)]
pub struct Piece {
    pub conditions: Vec<Within>,
    pub location: Location,
}

/// A function `(args, coordinates..., bool& real)` that gives the address of 16 bytes to copy: the first whose conditions
/// hold. Where none do it clears `real`, and the address means nothing.
#[derive(Clone, Debug)]
pub struct ChunkAddress {
    pub(super) coordinates: Vec<&'static str>,
    pub(super) choices: Vec<(Vec<Within>, Address)>,
}

/// A function `(args, coordinates...)` that gives an index.
#[derive(Clone, Debug)]
pub struct Mapping(pub &'static [&'static str], pub Index);

/// A function `(args, coordinates...)` that says whether all the conditions hold.
#[derive(Clone, Debug)]
pub struct Predicate(pub &'static [&'static str], pub Vec<Within>);

/// A function `(args, number)` that gives one of some pointers of one type.
#[derive(Clone, Debug)]
pub struct Pointers(pub Vec<Pointer>);

/// A function of two numbers.
#[derive(Clone, Copy, Debug)]
pub struct Combiner(pub Binary, pub DType);

/// A function of `args` that says whether each pair of pointers is equal. It is false if there are none.
#[derive(Clone, Debug)]
pub struct Aliased(pub Vec<[Pointer; 2]>);

/// Some elements in memory, which count only if they do not lie at another address.
#[derive(Clone, Debug)]
pub struct Span {
    pub start: Pointer,
    pub count: Dim,
    pub unless_at: Option<Pointer>,
}

/// A function `(args, visit)` that calls `visit(start, count)` for each.
#[derive(Clone, Debug)]
pub struct Spans(pub Vec<Span>);
