//! Millrace's journal, checkpoints and key-value store.
