//! Takes a [`Plan`](crate::plan::Plan) and runs it.
//!
//! A [`Program`] puts a scheduled plan and its compiled kernels on a device with the constants, and each [`Instance`]
//! adds the memory and the graph of one run at a time.

mod binding;
mod bounce;
mod budget;
mod captured;
mod constants;
mod copiers;
mod ferry;
mod host;
mod instance;
mod launch;
mod pieces;
mod pool;
pub(crate) mod program;
mod recording;
mod replay;
mod rotation;
pub(crate) mod select;
mod status;
pub(crate) mod stepping;
mod timing;

pub use binding::Place;
pub use budget::Budget;
pub use captured::CapturedRuns;
pub use constants::Constants;
pub use ferry::Ferry;
pub use instance::Instance;
pub use pool::{Block, Pool};
pub use program::{Options, Program};
pub use replay::DeviceSlice;
pub use select::select;
pub use status::first_cause;
