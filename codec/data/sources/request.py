"""What a command wants of a source."""

from typing import NamedTuple

from codec.data.index_cache import Progress


class Request(NamedTuple):
    progress: Progress
    ask_split: bool
    """Whether it is an error to name none of a dataset's several splits. Otherwise the train split is taken."""
    audio_only: bool
    """Whether transcripts will go unused, so that none is searched for, and an ambiguous one is no error."""
