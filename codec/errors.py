"""The one exception that users are meant to see."""


class CodecError(ValueError):
    """Bad input or a run that cannot go on. The message names the cause and the way out."""
