"""What a user of Meta's `encodec` would write to compress a file: WEIGHTS INPUT OUTPUT."""

import sys
from pathlib import Path

import soundfile
import torch
from encodec import EncodecModel, compress
from safetensors.torch import load_file

if __name__ == "__main__":
    model = EncodecModel.encodec_model_24khz(pretrained=False)
    model.load_state_dict(load_file(sys.argv[1]))
    model.name = "encodec_24khz"
    model.set_target_bandwidth(6.0)
    audio = torch.from_numpy(soundfile.read(sys.argv[2], dtype="float32")[0])[None]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    Path(sys.argv[3]).write_bytes(compress(model.to(device), audio.to(device)))
