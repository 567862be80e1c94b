//! The CPU target's kernels. Their loops are plain Rust, which [`vectorized`] compiles for each instruction set.

mod attention;
mod formula;
mod gemm;
mod lanes;
mod map;
mod math;
mod output;
mod product;
mod recurrent;
mod window;

use std::cell::RefCell;

pub use attention::Attention;
pub use formula::{Formula, Load};
pub use gemm::{Pack, Panels};
pub use lanes::{LaneWork, Lanes};
pub use map::Map;
pub use output::Output;
pub use product::{Left, Product};
pub use recurrent::Recurrent;
pub use window::{Geometry, Slide, Taps};

use crate::memory::{Buffer, Memory};

pub trait Kernel: Send + Sync {
    fn reads(&self) -> Vec<Buffer>;

    /// Refuses data that `run` cannot take.
    fn check(&self, _memory: &Memory) -> ketch_ir::Result<()> {
        Ok(())
    }

    fn run(&self, memory: &Memory, out: Output);
}

/// The elements that make a task of light work worth handing to another thread.
const TASK: usize = 1 << 14;

/// Runs the body, and all that is inlined into it, with the processor's widest vectors.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::kernels::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
use vectorized;

/// The bound makes the body a plain `FnOnce`. Any other closure is called through a shim that may not be inlined.
#[inline(always)]
fn dispatch(body: impl FnOnce()) {
    pulp::Arch::new().dispatch(body);
}

/// Lends this thread's working memory, whose contents are left over from earlier use.
fn with_workspace<T>(count: usize, work: impl FnOnce(&mut [f32]) -> T) -> T {
    const LINE: usize = 16;
    thread_local!(static WORKSPACE: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });
    WORKSPACE.with_borrow_mut(|floats| {
        floats.resize(floats.len().max(count + LINE), 0.0);
        let start = floats.as_ptr().align_offset(4 * LINE).min(LINE);
        work(&mut floats[start..start + count])
    })
}
