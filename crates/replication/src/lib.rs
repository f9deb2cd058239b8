//! Millrace's Raft groups, peer transport and liveness.
