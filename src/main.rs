fn main() -> std::process::ExitCode {
    holdover::cli::main()
}
