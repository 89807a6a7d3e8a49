"""Workloads, defined once. asv and the tools run the `CASES` of every module here."""
