"""The exception and the warning that users are meant to see."""

from codec import terminal


class CodecError(ValueError):
    """Bad input or a run that cannot go on. The message names the cause and the way out."""

    def __str__(self) -> str:
        return terminal.message(super().__str__())


class LaterVersion(CodecError):
    """A stored file that is whole, but in a format that this release does not know yet."""

    def __init__(self, origin: object, found: object, newest: object) -> None:
        super().__init__(f"{origin} has format version {found}; this release reads {newest}. Upgrade encodec-jax.")


class CodecWarning(UserWarning):
    """The result was produced, but may not be what the user wanted."""

    def __str__(self) -> str:
        return terminal.message(super().__str__())
