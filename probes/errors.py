"""The error that a head, a bound or a gate raises."""


class ProbeError(ValueError):
    """The message says what was given, and what to do."""
