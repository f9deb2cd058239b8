//! The operations that every Millrace front offers.
