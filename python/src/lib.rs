//! The module `ketch._native`. The public classes, in `python/ketch`, are thin layers over it.

mod arrays;
mod command;
mod dtypes;
mod engine;
mod errors;
mod interrupt;
mod notices;
mod options;
mod provider;
mod quantize;
mod tensors;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // From now on, a forked child knows that it is one.
    ketch_process::Process::current();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(engine::data_files, module)?)?;
    module.add_function(wrap_pyfunction!(engine::has_gpu, module)?)?;
    module.add_function(wrap_pyfunction!(command::run_command, module)?)?;
    module.add_function(wrap_pyfunction!(command::isolate_compiler, module)?)?;
    module.add_function(wrap_pyfunction!(provider::check_provider_options, module)?)?;
    module.add_function(wrap_pyfunction!(quantize::quantize, module)?)?;
    module.add_class::<engine::Engine>()
}
