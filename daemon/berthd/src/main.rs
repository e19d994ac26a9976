fn main() -> std::process::ExitCode {
    berthd::run()
}
