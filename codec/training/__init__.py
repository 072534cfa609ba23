"""Training: `codec.train`, the loop that every run goes through, and its two tasks. Start reading at `loop.py`."""
