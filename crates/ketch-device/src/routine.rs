//! What a vendor library is asked to compute. It is plain data, and the same for every vendor.

use std::fmt;

use ketch_ir::DType;

use crate::Arch;

/// Every operand of a routine starts at a multiple of this many bytes.
pub const OPERAND_ALIGNMENT: usize = 16;

/// The job that a vendor's library does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Library {
    /// Matrix products: cuBLASLt.
    Products,
    /// Convolutions and pools: cuDNN.
    Windows,
}

impl Library {
    /// Every library.
    pub const ALL: [Self; 2] = [Self::Products, Self::Windows];
}

/// An operation with the layouts of its operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Routine {
    /// What is computed.
    pub operation: Operation,
    /// The left matrix, or the image.
    pub input: Strided,
    /// The right matrix, or the filters. A pool has none.
    pub weights: Option<Strided>,
    /// What is done to each element before it is stored.
    pub epilogue: Epilogue,
    /// What is stored.
    pub result: Strided,
}

/// Images are `[batch, channels, spatial...]`, and they and their filters lie densely with axis 1 innermost.
/// Sums are float32, or float64 for float64, and operands are never rounded to a shorter type. A product or a
/// convolution may also take int8 and give exact int32 sums.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// `[batch, rows, depth]` times `[batch, depth, columns]`.
    Product,
    /// Filters are `[outputs, channels / groups, window...]`.
    Convolution(Sliding),
    /// Filters are `[channels, outputs / groups, window...]`.
    TransposedConvolution(Sliding),
    /// The largest element of each window.
    MaxPool(Sliding),
    /// The sum of each window.
    SumPool(Sliding),
}

/// A window over each spatial axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sliding {
    /// The number of taps.
    pub size: Vec<usize>,
    /// The distance between windows.
    pub strides: Vec<usize>,
    /// The distance between taps.
    pub dilations: Vec<usize>,
    /// The padding on both sides.
    pub padding: Vec<usize>,
    /// The number of independent groups of channels.
    pub groups: usize,
}

/// Makes `x` into `relu(scale * x + bias + addend)`, leaving out what is absent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epilogue {
    /// The bits of a float64.
    pub scale: Option<u64>,
    /// Whether there is a dense vector of the result's type, with an element for each column or channel.
    pub bias: bool,
    /// A tensor with the result's type and sizes.
    pub addend: Option<Strided>,
    /// Whether negative numbers become zero.
    pub relu: bool,
}

/// A tensor's layout in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strided {
    /// The type of its elements.
    pub dtype: DType,
    /// By axis.
    pub sizes: Vec<usize>,
    /// By axis, in elements. That of an axis of size one means nothing.
    pub strides: Vec<usize>,
}

/// One thing for each piece of memory that a call may take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "`Routine` and `Algorithm` describe them")]
pub struct Operands<T> {
    pub input: T,
    pub weights: T,
    pub bias: T,
    pub addend: T,
    pub result: T,
    pub workspace: T,
}

impl<T> Operands<T> {
    /// Each with its name, those that are read first.
    pub fn named(self) -> [(&'static str, T); 6] {
        let Self { input, weights, bias, addend, result, workspace } = self;
        [
            ("input", input),
            ("weights", weights),
            ("bias", bias),
            ("addend", addend),
            ("result", result),
            ("workspace", workspace),
        ]
    }

    /// Converts each one.
    pub fn map<U>(self, convert: impl Fn(T) -> U) -> Operands<U> {
        let [input, weights, bias, addend, result, workspace] = self.named().map(|(_, each)| convert(each));
        Operands { input, weights, bias, addend, result, workspace }
    }
}

/// How a stack of matrices lies, in the terms of BLAS.
#[derive(Clone, Copy)]
pub(crate) struct Matrices {
    /// Whether the elements of a row are neighbours, and not those of a column.
    pub by_rows: bool,
    /// Elements from one such line to the next.
    pub leading: usize,
}

impl Strided {
    /// Row-major, with one axis moved innermost.
    pub fn dense(dtype: DType, sizes: Vec<usize>, inner: usize) -> Self {
        let (mut strides, mut stride) = (vec![0; sizes.len()], 1usize);
        let others = (0..sizes.len()).rev().filter(|&axis| axis != inner);
        for axis in (inner < sizes.len()).then_some(inner).into_iter().chain(others) {
            strides[axis] = stride;
            stride = stride.saturating_mul(sizes[axis]);
        }
        Self { dtype, sizes, strides }
    }

    /// Bytes from its first element to the end of its last.
    pub fn extent(&self) -> usize {
        let reaches = self.sizes.iter().zip(&self.strides).map(|(size, &by)| size.saturating_sub(1).saturating_mul(by));
        reaches.fold(1, usize::saturating_add).saturating_mul(self.dtype.bytes())
    }

    fn is_dense(&self, inner: usize) -> bool {
        let dense = Self::dense(self.dtype, self.sizes.clone(), inner);
        (0..self.sizes.len()).all(|axis| self.sizes[axis] == 1 || self.strides[axis] == dense.strides[axis])
    }

    pub(crate) fn matrices(&self) -> Option<Matrices> {
        let (&[_, rows, columns], &[_, down, across]) = (&self.sizes[..], &self.strides[..]) else { return None };
        let lines = |by_rows, (count, leading), (length, step)| {
            let leading = if count == 1 { length } else { leading };
            ((length == 1 || step == 1) && leading >= length).then_some(Matrices { by_rows, leading })
        };
        lines(true, (rows, down), (columns, across)).or_else(|| lines(false, (columns, across), (rows, down)))
    }
}

impl Operation {
    /// The window, unless this is a product.
    pub fn sliding(&self) -> Option<&Sliding> {
        match self {
            Self::Product => None,
            Self::Convolution(sliding)
            | Self::TransposedConvolution(sliding)
            | Self::MaxPool(sliding)
            | Self::SumPool(sliding) => Some(sliding),
        }
    }

    /// Whether an operand may lie like this. Libraries count in 32 bits.
    pub fn reads(&self, operand: &Strided) -> bool {
        let is_sound = operand.sizes.len() == operand.strides.len() && !operand.sizes.contains(&0);
        let fits = operand.extent() / operand.dtype.bytes() <= i32::MAX as usize;
        is_sound && fits && if *self == Self::Product { operand.matrices().is_some() } else { operand.is_dense(1) }
    }

    /// Whether the result or the addend may lie like this.
    fn writes(&self, result: &Strided) -> bool {
        let is_apart = |Matrices { by_rows, leading }| {
            by_rows && (result.sizes[0] == 1 || result.strides[0] >= result.sizes[1].saturating_mul(leading))
        };
        self.reads(result) && (*self != Self::Product || result.matrices().is_some_and(is_apart))
    }
}

impl Sliding {
    /// Whether these windows over an image of `large` give one of `small`.
    fn connects(&self, large: &[usize], small: &[usize]) -> bool {
        let lists = [&self.size, &self.strides, &self.dilations, &self.padding];
        let rank = self.size.len();
        let is_sound = lists.iter().all(|list| list.len() == rank && list.iter().all(|&number| number < 1 << 15))
            && lists[..3].iter().all(|list| !list.contains(&0));
        let on_axis = |axis: usize| {
            let reach = (self.size[axis] - 1) * self.dilations[axis] + 1;
            let room = (large[2 + axis] + 2 * self.padding[axis]).checked_sub(reach);
            self.padding[axis] < reach && room.is_some_and(|room| room / self.strides[axis] + 1 == small[2 + axis])
        };
        let has_rank = (1..=3).contains(&rank) && large.len() == 2 + rank && small.len() == 2 + rank;
        is_sound && has_rank && large[0] == small[0] && (0..rank).all(on_axis)
    }

    fn convolves(&self, large: &[usize], filters: &[usize], small: &[usize]) -> bool {
        let divides = |channels: usize| channels.is_multiple_of(self.groups);
        self.connects(large, small)
            && divides(large[1])
            && divides(small[1])
            && filters == [&[small[1], large[1] / self.groups], &self.size[..]].concat()
    }
}

impl Routine {
    /// The library that computes it.
    pub fn library(&self) -> Library {
        if self.operation == Operation::Product { Library::Products } else { Library::Windows }
    }

    /// Whether the libraries of an architecture's vendor take it.
    pub fn suits(&self, arch: Arch) -> bool {
        // MIOpen has no float64, and cuDNN does not give a convolution's exact integer sums.
        let lacking = if arch.is_amd() { DType::F64 } else { DType::I8 };
        self.is_supported() && (self.library() == Library::Products || self.input.dtype != lacking)
    }

    /// Whether its sizes agree, and it keeps to the types, layouts and epilogues that some vendor's libraries take.
    pub fn is_supported(&self) -> bool {
        let Self { operation, input, weights, epilogue, result } = self;
        let widens = *operation == Operation::Product && input.dtype.bytes() == 2 && result.dtype == DType::F32;
        let is_operand = |operand: &Strided| operand.dtype == input.dtype && operation.reads(operand);
        let is_result =
            |other: &Strided| (other.dtype, &other.sizes) == (result.dtype, &result.sizes) && operation.writes(other);
        // cuDNN has no float64 algorithm for several kinds of convolution.
        let takes_floats = input.dtype.is_float()
            && (input.dtype != DType::F64
                || !matches!(operation, Operation::Convolution(_) | Operation::TransposedConvolution(_)))
            && (result.dtype == input.dtype || widens);
        let convolves_bytes = matches!(operation, Operation::Convolution(_))
            && (input.dtype, result.dtype, epilogue) == (DType::I8, DType::I32, &Epilogue::default());
        (takes_floats || convolves_bytes || self.multiplies_bytes())
            && [input].into_iter().chain(weights).all(is_operand)
            && [result].into_iter().chain(&epilogue.addend).all(is_result)
            && self.sizes_agree()
            && self.epilogue_is_supported()
    }

    /// cuBLASLt wants int8 operands that both run along the depth, in whole words.
    fn multiplies_bytes(&self) -> bool {
        let lies = |tensor: &Strided, dtype: DType, inner: usize| {
            let is_aligned = |elements: usize| (elements * dtype.bytes()).is_multiple_of(OPERAND_ALIGNMENT);
            let is_even = |lines: Matrices| lines.by_rows == (inner == 2) && is_aligned(lines.leading);
            tensor.dtype == dtype
                && tensor.matrices().is_some_and(is_even)
                && is_aligned(tensor.sizes[inner])
                && (tensor.sizes[0] == 1 || is_aligned(tensor.strides[0]))
        };
        (&self.operation, &self.epilogue) == (&Operation::Product, &Epilogue::default())
            && lies(&self.input, DType::I8, 2)
            && self.weights.as_ref().is_some_and(|weights| lies(weights, DType::I8, 1))
            && lies(&self.result, DType::I32, 2)
    }

    fn sizes_agree(&self) -> bool {
        let (x, y) = (&self.input.sizes[..], &self.result.sizes[..]);
        match (&self.operation, self.weights.as_ref().map(|weights| &weights.sizes[..])) {
            (Operation::Product, Some(w)) => x[..2] == y[..2] && w == [x[0], x[2], y[2]] && x[0] <= 65535,
            (Operation::Convolution(sliding), Some(w)) => sliding.convolves(x, w, y),
            (Operation::TransposedConvolution(sliding), Some(w)) => sliding.convolves(y, w, x),
            (Operation::MaxPool(sliding) | Operation::SumPool(sliding), None) => {
                sliding.connects(x, y) && x[1] == y[1] && sliding.dilations.iter().all(|&dilation| dilation == 1)
            }
            _ => false,
        }
    }

    fn epilogue_is_supported(&self) -> bool {
        let Epilogue { bias, ref addend, relu, .. } = self.epilogue;
        let only_scales = !bias && !relu && addend.is_none();
        match self.operation {
            Operation::Product if self.input.dtype == DType::F64 || self.input.sizes[0] > 1 => !bias && !relu,
            // cuBLASLt's ReLU turns NaN into zero.
            Operation::Product => !relu,
            Operation::Convolution(_) => bias || only_scales,
            _ => only_scales,
        }
    }

    /// The factor of the epilogue.
    pub(crate) fn scale(&self) -> f64 {
        self.epilogue.scale.map_or(1.0, f64::from_bits)
    }

    /// The result's axis that a bias runs along.
    pub(crate) fn bias_axis(&self) -> usize {
        if self.operation == Operation::Product { 2 } else { 1 }
    }

    /// The bytes that each operand of a supported routine spans, or zero if it is absent.
    pub fn extents(&self, workspace: usize) -> Operands<usize> {
        let extent = |operand: &Option<Strided>| operand.as_ref().map_or(0, Strided::extent);
        Operands {
            input: self.input.extent(),
            weights: extent(&self.weights),
            bias: usize::from(self.epilogue.bias) * self.result.sizes[self.bias_axis()] * self.result.dtype.bytes(),
            addend: extent(&self.epilogue.addend),
            result: self.result.extent(),
            workspace,
        }
    }
}

impl fmt::Display for Strided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} by {:?}", self.dtype, self.sizes, self.strides)
    }
}

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.operation {
            Operation::Product => "product",
            Operation::Convolution(_) => "convolution",
            Operation::TransposedConvolution(_) => "transposed convolution",
            Operation::MaxPool(_) => "max pool",
            Operation::SumPool(_) => "sum pool",
        };
        write!(f, "{name} of {}", self.input)?;
        self.weights.iter().try_for_each(|weights| write!(f, " and {weights}"))?;
        write!(f, " into {}", self.result)?;
        if let Some(Sliding { size, strides, dilations, padding, groups }) = self.operation.sliding() {
            write!(f, ", window {size:?} strides {strides:?} dilations {dilations:?} padding {padding:?}")?;
            write!(f, " groups {groups}")?;
        }
        let Epilogue { scale, bias, addend, relu } = &self.epilogue;
        let parts = [(scale.is_some(), "scale"), (*bias, "bias"), (addend.is_some(), "addend"), (*relu, "relu")];
        parts.iter().filter(|(present, _)| *present).try_for_each(|(_, part)| write!(f, ", {part}"))
    }
}
