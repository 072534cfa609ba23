"""Training a codec. One step is `step.py`, `chain.py` and `update.py`."""
