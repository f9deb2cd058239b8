"""Starts and stops the clusters and the client programs that the tests use."""
