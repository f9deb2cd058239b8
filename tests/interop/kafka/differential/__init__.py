"""Sends the same requests to Apache Kafka and to Millrace, and compares the answers.

A scenario, in `scenarios`, is given a `Both`; start reading at `both.py`. `compare.py` says what
counts as the same answer, and `accepted.py` lists the differences that stand.
"""
