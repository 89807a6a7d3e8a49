"""Cython modules that check arrays, fill in a job and run a C kernel on it."""
