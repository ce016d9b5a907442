"""The exception for invalid user input."""


class InputError(ValueError):
    """A file or an option cannot be used. The message names it, the cause and the remedy."""
