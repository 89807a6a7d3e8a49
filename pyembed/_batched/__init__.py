"""Lookups in many tables."""
