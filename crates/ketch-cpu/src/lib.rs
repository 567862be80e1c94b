//! Internal to Ketch: the reference meaning of each primitive, and the CPU target.

pub mod reference;
