//! Internal to Ketch: threads that survive a fork, work that can be interrupted, and a heap that gives memory back.
//!
//! A forked child has its parent's memory and only one of its threads. So a fork waits until no other thread is in the
//! middle of Ketch's work ([`delay_fork`]), and the child starts threads of its own ([`parallel`], [`PerProcess`]).

mod apart;
mod fork;
mod interrupt;
mod per_process;
mod task;
mod threads;
mod trimming;

pub use apart::for_each_apart;
pub use fork::{ForkDelay, Process, allow_fork, delay_fork};
pub use interrupt::{Caller, Interrupted, aside, interruptible, is_interruptible};
pub use per_process::PerProcess;
pub use task::{Cancellation, Task};
pub use threads::{Entered, Threads, parallel};
pub use trimming::{keep_trimming_heap, retain_heap};
