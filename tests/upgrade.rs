//! What a release stored opens, whole, in this build. `upgrade/run` upgrades a running cluster of that release.

mod folders;

/// The binary of the release, which `upgrade/run` builds.
pub fn released_binary() -> String {
    std::env::var("RELEASED_MILLRACE").expect("tests/upgrade/run runs this test")
}
