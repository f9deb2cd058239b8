//! Millrace's gRPC front.
