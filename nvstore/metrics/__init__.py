"""Counting requests, and showing the counts to Prometheus."""
