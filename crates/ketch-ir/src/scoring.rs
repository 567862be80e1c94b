//! How [`Op::Attention`](crate::Op::Attention) turns dot products into weights.

/// A key's score is `max(cap * tanh(scale * q·k) + bias, floor)`, and its weight is the softmax of those. Each number
/// is the bits of a float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scoring {
    /// The factor of each dot product.
    pub scale: u32,
    /// A soft cap, as in Gemma 2. Without one there is no tangent.
    pub cap: Option<u32>,
    /// The least score, if there is one. A NaN stays. It does not go with [`SoftmaxGuard::Masked`].
    pub floor: Option<u32>,
    /// What is done to the weights.
    pub guard: SoftmaxGuard,
}

impl Scoring {
    /// With no cap and no floor.
    pub fn new(scale: f32, guard: SoftmaxGuard) -> Self {
        Self { scale: scale.to_bits(), cap: None, floor: None, guard }
    }
}

/// What attention does to the result of its softmax. That is NaN in a row with a score that is NaN or infinity, and
/// in one whose scores are all minus infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SoftmaxGuard {
    /// Nothing: such a row's results are NaN.
    None,
    /// Such a row's weights become zero.
    Nan,
    /// A bias of minus infinity masks a key, as in ONNX's own operators. The score is then minus infinity whatever the
    /// key holds, a target need not read the value, and a row with every key masked has weights of zero.
    Masked,
    /// Each weight is multiplied by zero where `keep` is false, as in Conformers and DeBERTa. It needs `keep`, and does
    /// not go with a [`KeyMask`](crate::KeyMask).
    Kept,
}
