//! The `ketch` command.

#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    ketch_cli::main()
}
