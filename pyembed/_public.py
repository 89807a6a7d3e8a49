"""The paths by which pickles name our functions and classes."""


def publish(module: str, *members: object) -> None:
    """Makes pickles and help() name `members` by their public module, so that code can move."""
    for member in members:
        member.__module__ = module
