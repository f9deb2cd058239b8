//! The programs that tests run.

use millrace_testkit::{Command, Surroundings};

/// The binary that Cargo built for these tests.
pub const MILLRACE: &str = env!("CARGO_BIN_EXE_millrace");

/// The binary under test. `TESTED_MILLRACE` names another build than [`MILLRACE`], such as a release.
pub fn tested_binary() -> String {
    std::env::var("TESTED_MILLRACE").unwrap_or_else(|_| MILLRACE.into())
}

/// The binary of the last release, which `tests/upgrade/run` builds.
pub fn released_binary() -> String {
    std::env::var("RELEASED_MILLRACE").expect("tests/upgrade/run runs this test")
}

/// The binary under test, with the words of `line` as its arguments.
pub fn millrace(line: &str) -> Command {
    Command::new(tested_binary(), Surroundings::Isolated).args(line.split_whitespace())
}

/// This test program, to run one of its ignored tests as a process that can be killed and frozen.
pub fn own_test(name: &str) -> Command {
    let program = std::env::current_exe().unwrap();
    let arguments = [name, "--exact", "--ignored", "--nocapture"];
    Command::new(program, Surroundings::Isolated).args(arguments)
}
