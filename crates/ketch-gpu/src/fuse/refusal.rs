//! Why a fusion did not fire. `ketch inspect --stage fused` prints these, and `KETCH_LOG=ketch_gpu::fuse=debug` logs them.

use std::fmt;

use ketch_ir::Value;

/// What was tried for a node.
#[derive(Clone, Copy, Debug)]
pub enum Attempt {
    /// To apply it in the epilogue of this anchor.
    Epilogue(Value),
    /// To compute it side by side with this anchor.
    Sibling(Value),
    /// To compute it in each kernel that reads it.
    Inlining,
    /// To have a concatenation's parts written straight into it.
    InPlace,
    /// To have the GEMMs on either side of a norm do its work.
    Folding,
    /// To compute a GEMM in the kernel of this one, which reads its result.
    Mlp(Value),
    /// To have this attention's kernel store a KV cache.
    Appending(Value),
    /// To have the kernel that stores a tensor find an end of its range.
    Measuring,
}

/// An attempt that failed.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub value: Value,
    pub attempt: Attempt,
    pub reason: String,
}

/// All of a graph's.
#[derive(Default)]
pub struct Refusals(pub Vec<Refusal>);

impl Refusals {
    pub fn add(&mut self, value: Value, attempt: Attempt, reason: String) {
        let refusal = Refusal { value, attempt, reason };
        tracing::debug!("{value} {refusal}");
        self.0.push(refusal);
    }
}

/// What follows the value's name.
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.attempt {
            Attempt::Epilogue(anchor) => write!(f, "is not in the epilogue of {anchor}"),
            Attempt::Sibling(anchor) => write!(f, "does not share the kernel of {anchor}"),
            Attempt::Inlining => write!(f, "is not inlined"),
            Attempt::InPlace => write!(f, "is not assembled in place"),
            Attempt::Folding => write!(f, "is not folded into GEMMs"),
            Attempt::Mlp(second) => write!(f, "is not one MLP with {second}"),
            Attempt::Appending(attention) => write!(f, "is not appended to by {attention}"),
            Attempt::Measuring => write!(f, "is not found by its operand's kernel"),
        }?;
        write!(f, ": {}", self.reason)
    }
}
