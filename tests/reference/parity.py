"""What it means for our model to equal a PyTorch one."""

import jax
import numpy as np
import torch

from tests.support.cases import relative_error

# The PyTorch packages warn about their own deprecations and empty mel bands.
PEER_WARNINGS = "ignore:::(torch|encodec|audiocraft|transformers|omegaconf).*"


def assert_same_codes(model, latents, ours, theirs):
    """Equal but for near-ties, each proven in float64, in under 0.5% of frames. All are [frames, ...]."""
    centroids = np.asarray(model.variables["codebook"]["quantizer"]["centroids"], float)
    differing = np.flatnonzero((ours != theirs).any(1))
    for frame in differing:
        stage = np.flatnonzero(ours[frame] != theirs[frame])[0]
        residual = latents[frame] - centroids[np.arange(stage), theirs[frame, :stage]].sum(0)
        a, b = (np.linalg.norm(residual - centroids[stage, codes[frame, stage]]) for codes in (ours, theirs))
        assert abs(a - b) < 1e-4 * np.linalg.norm(latents[frame])
    assert len(differing) < 0.005 * len(ours)
    return len(differing) / len(ours)


@torch.no_grad()
def assert_parity(model, peer, audio):
    """`peer` has Meta's or AudioCraft's modules, or transformers'. `audio` is one segment."""
    stack = getattr(peer.quantizer, "vq", peer.quantizer)
    latents = peer.encoder(torch.from_numpy(audio))
    codes = stack.encode(latents)
    decoded = peer.decoder(stack.decode(codes)).numpy()
    codes, latents = codes.permute(1, 2, 0).numpy().astype(np.int32), latents.numpy().mT

    def parts(module, audio, codes):
        latents = module.encoder(audio)
        return latents, module.quantizer.encode(latents), module.decode(codes)

    ours = jax.device_get(
        jax.jit(lambda *given: model.module.apply(*given, method=parts))(model.variables, audio.mT, codes)
    )
    errors = relative_error(ours[0], latents), relative_error(ours[2].mT, decoded)
    flipped = assert_same_codes(model, *(x.reshape(-1, x.shape[-1]) for x in (latents, ours[1], codes)))
    print(f"latents {errors[0]:.1e}, audio {errors[1]:.1e}, frames with a near-tie {flipped:.2%}")
    assert max(errors) < 1e-4
    assert len(np.unique(codes[..., 0])) > 3, "the codebook is not being exercised"
