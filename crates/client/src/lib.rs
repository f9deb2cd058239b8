//! The Rust client for Millrace.
