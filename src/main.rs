//! The `stepring` command.

fn main() -> std::process::ExitCode {
    stepring::cli::run(std::env::args_os()).into()
}
