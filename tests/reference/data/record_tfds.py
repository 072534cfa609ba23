"""Write tests/recorded/tfds.tar.gz: tiny datasets with real Audio features, as the catalogue's speech corpora have.

Run it in an environment with tensorflow, tensorflow-datasets, importlib_resources and pydub.
"""

import io
import tarfile
import tempfile
import wave
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

RAMP = (np.arange(-200, 200) * 64).astype(np.int16)


def wav(samples=RAMP):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((samples.ndim, 2, 22050, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return io.BytesIO(file.getvalue())


CASES = {
    "int16": ("tfrecord", {"dtype": np.int16, "file_format": "wav"}, wav),
    "int64": ("array_record", {"file_format": "wav"}, wav),
    "float32": ("tfrecord", {"dtype": np.float32, "shape": (400,)}, lambda: RAMP / np.float32(2**15)),
    "float32_from_wav": ("tfrecord", {"dtype": np.float32, "file_format": "wav"}, wav),
    "stereo_zlib": (
        "tfrecord",
        {"dtype": np.int16, "shape": (None, 2), "encoding": "zlib", "file_format": "wav"},
        lambda: wav(np.stack([RAMP, -RAMP], axis=1)),
    ),
    "lazy": ("array_record", {"dtype": np.int16, "file_format": "wav", "lazy_decode": True}, wav),
}


def build(folder, name, file_format, options, example):
    class Ramps(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"speech": tfds.features.Audio(sample_rate=22050, **options), "text": tfds.features.Text()}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples(2), "test": self._generate_examples(1)}

        def _generate_examples(self, count):
            return ((key, {"speech": example(), "text": "a ramp"}) for key in range(count))

    Ramps.name = f"as_{name}"
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    Ramps(data_dir=folder, file_format=file_format).download_and_prepare(download_config=config)


if __name__ == "__main__":
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in CASES.items():
            build(scratch, name, *case)
        with tarfile.open(Path(__file__).parents[2] / "recorded" / "tfds.tar.gz", "w:gz") as archive:
            for path in sorted(Path(scratch).glob("as_*")):
                archive.add(path, path.name)
