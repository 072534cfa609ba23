"""The exception and the warning that users are meant to see."""


class CodecError(ValueError):
    """Bad input or a run that cannot go on. The message names the cause and the way out."""


class CodecWarning(UserWarning):
    """The result was produced, but may not be what the user wanted."""
