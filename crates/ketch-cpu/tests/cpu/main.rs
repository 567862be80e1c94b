//! The reference gives known values, and the CPU target gives the reference's.

mod known_values;
mod target;
