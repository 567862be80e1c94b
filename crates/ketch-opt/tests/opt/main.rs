//! The passes give the forms that they promise, and keep the reference's results.

mod random;
