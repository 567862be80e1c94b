//! Tests on small hand-written and random plans, all of one kernel.

mod plans;
mod running;
