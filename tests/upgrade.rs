//! What a release stored opens, whole, in this build. `upgrade/run` upgrades a running cluster of that release.

mod folders;
