"""Gradients of lookups, and optimisers that apply them in place."""
