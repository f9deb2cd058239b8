"""The matrix of real clients. README.md says how it works."""
