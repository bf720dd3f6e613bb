"""The two kinds of failure that are reported as a message rather than a traceback."""


class InputError(ValueError):
    """Bad config, data or usage. The message names the key, or the file and row."""


class RunError(RuntimeError):
    """A failure while running. The message gives the first cause."""
