//! Internal to Ketch's tests: seeded random graphs, and comparison with the reference.
//!
//! ```
//! use ketch_testing::{Recipe, check_random_graphs};
//!
//! check_random_graphs(10, &Recipe::default(), |case| ketch_cpu::reference::run(&case.graph, &case.inputs));
//! ```
//!
//! A failure prints its seed and graph. `KETCH_SEEDS=17` repeats that case, and `KETCH_SEEDS=0..5000` tries more.

#![forbid(unsafe_code)]

mod case;
mod compare;
mod decisions;
mod fill;
mod generate;
mod recurrent;

pub use case::{Case, check_random_graphs, random_tensor, seeds};
pub use compare::{compare, tolerance};
pub use decisions::deciding_case;
pub use fill::tensor_from;
pub use generate::{Family, Recipe};
pub use recurrent::recurrent_layers;
