"""Tables and their row formats."""
