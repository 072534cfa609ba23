"""Audio files, sources, clip sampling and the bundled sample."""

from pathlib import Path

SAMPLE = Path(__file__).parent / "sample"
