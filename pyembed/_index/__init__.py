"""Approximate search: a graph proposes rows, and exact search scores them."""
