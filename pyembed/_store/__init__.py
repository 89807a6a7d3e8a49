"""Tables that change, and the keys of their rows."""
