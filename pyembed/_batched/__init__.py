"""Lookups in many tables."""

from .batch import TableBatch

__all__ = ["TableBatch"]  # stored pickles name this
