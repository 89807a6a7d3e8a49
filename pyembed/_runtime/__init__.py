"""The choice of ISA and thread count."""
