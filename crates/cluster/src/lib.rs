//! Millrace's metadata: nodes, topics and placement.
