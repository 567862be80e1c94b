//! Tables of functions from libraries that are loaded at run time.

use std::error::Error as _;

/// Declares a struct of C functions that each return a status, with a `load` that looks every one up.
macro_rules! function_table {
    ($(#[$doc:meta])* struct $Table:ident { $(fn $name:ident($($argument:ident: $ty:ty),*);)+ }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub struct $Table {
            $(pub $name: unsafe extern "C" fn($($argument: $ty),*) -> std::ffi::c_int,)+
        }

        impl $Table {
            /// Gives the name of the first function that is missing.
            ///
            /// # Safety
            /// The library's functions have the declared types, and it stays loaded while they are used.
            pub unsafe fn load(library: &libloading::Library) -> std::result::Result<Self, &'static str> {
                // SAFETY: the caller's promise.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)+ }) }
            }
        }
    };
}
pub(crate) use function_table;

/// Calls a function of a table, and turns its status into a `Result` that names it.
macro_rules! call {
    ($table:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $table.check(stringify!($name), ($table.$name)($($argument),*))
    };
}
pub(crate) use call;

/// What the system's loader said.
pub(crate) fn reason(error: &libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}
