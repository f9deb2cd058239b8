//! Bugs that the fault harness plants, to show that it catches them.

/// Whether the variable `PLANTED_BUG` names this bug.
#[cfg(debug_assertions)]
pub fn is_planted(bug: &str) -> bool {
    use std::sync::LazyLock;
    static PLANTED: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("PLANTED_BUG").ok());
    PLANTED.as_deref() == Some(bug)
}

/// A release build has none.
#[cfg(not(debug_assertions))]
pub const fn is_planted(_bug: &str) -> bool {
    false
}
