"""Lists of audio. A reader gives an `Entry` for each row, and `entries.to_corpus` makes recordings of those."""
