"""The one exception that users are meant to see."""


class ParallelError(ValueError):
    """A layout or an operation that cannot work. The message names the cause and the way out."""
