"""The requests that both brokers are sent, by subject."""
