"""One folder for each family of codecs.

Its `model.py` registers its config. Any of its modules may list, as `FORMATS`, what it adds to `codec.formats`.
"""
