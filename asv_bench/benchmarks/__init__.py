"""Workloads, defined once. asv and tools/benchmark.py both run them."""
