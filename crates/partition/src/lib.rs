//! One replica of a Millrace partition.
