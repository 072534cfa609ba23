"""A run with AudioCraft's model, discriminator, losses and balancer, in the order of its compression solver."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from flax.traverse_util import flatten_dict

from codec.config import Config
from codec.evaluation import metrics
from codec.families.encodec.tensors import discriminator_slots, to_torch
from codec.training import validation
from codec.training.codec import state
from codec.training.inputs import Inputs
from codec.training.report.display import Display
from tests.reference import peers


def train(config: Config, on_log: Callable[[int, Mapping[str, float]], None], helped: bool) -> None:
    torch.manual_seed(config.train.seed)
    inputs = Inputs(config, Display(quiet=True))
    model, adversary = peers.audiocraft_model(config.model).train(), peers.adversary(config)
    if helped:
        _start_as(state.initial(config, inputs.sampler), config, model, adversary.adversary)
        for layer in model.quantizer.vq.layers:
            _keep_replacements(layer._codebook)
    mel, balancer = peers.mel_loss(config.model.sample_rate), peers.balancer()
    optimizer = torch.optim.Adam(model.parameters(), config.optimizer.learning_rate, config.optimizer.betas)
    averaged, weight = peers.audiocraft_model(config.model), 0.0
    for step in range(1, config.train.steps + 1):
        original = torch.from_numpy(inputs.sampler.batch(step, range(config.train.batch_size))).mT
        result = model(original)
        discriminator = adversary.train_adv(result.x, original)
        losses = {"waveform": torch.nn.functional.l1_loss(result.x, original), "mel": mel(result.x, original)}
        losses["adversarial"], losses["feature"] = adversary(result.x, original)
        result.penalty.backward(retain_graph=True)
        balancer.backward(losses, result.x)
        optimizer.step()
        optimizer.zero_grad()

        # AudioCraft's average also covers the codebooks, and has no bias towards the start.
        weight = config.optimizer.average_decay * weight + 1
        for average, latest in zip(averaged.state_dict().values(), model.state_dict().values(), strict=True):
            average.lerp_(latest, 1 / weight)

        losses |= {"discriminator": discriminator, "commitment": result.penalty}
        row = {f"loss/{name}": value.item() for name, value in losses.items()}
        row["codebook/perplexity"] = _perplexity(model)
        if step % config.train.validate_every == 0:
            row |= _scores(config, averaged, inputs.validation_clips())
        on_log(step, row)


def _start_as(first: state.TrainState, config: Config, model: torch.nn.Module, discriminator: torch.nn.Module) -> None:
    """Take the very weights that our run of this seed starts from, since they decide much of a short run."""
    variables = {"params": first.generator} | {name: {"quantizer": part} for name, part in first.quantizer.items()}
    networks = {name: value for name, value in to_torch(config.model, variables).items() if "quantizer" not in name}
    params = flatten_dict(first.discriminator)
    judges = {slot.name: slot.to_torch(params[slot.path]) for slot in discriminator_slots(first.discriminator)}
    for module, weights in ((model, networks), (discriminator, judges)):
        module.load_state_dict(module.state_dict() | {name: torch.tensor(value) for name, value in weights.items()})


def _keep_replacements(codebook: torch.nn.Module) -> None:
    """AudioCraft replaces a dead code, and then overwrites it from the old moving averages. This restarts those."""
    replace = codebook.replace_

    def replace_and_restart(samples: torch.Tensor, mask: torch.Tensor) -> None:
        replace(samples, mask)
        codebook.cluster_size[mask] = codebook.threshold_ema_dead_code
        codebook.embed_avg.data[mask] = codebook.embed[mask] * codebook.threshold_ema_dead_code

    codebook.replace_ = replace_and_restart


def _perplexity(model: torch.nn.Module) -> float:
    counts = torch.stack([layer._codebook.cluster_size for layer in model.quantizer.vq.layers])
    return torch.distributions.Categorical(counts).perplexity().mean().item()


@torch.no_grad()
def _scores(config: Config, model: torch.nn.Module, clips: Sequence[np.ndarray]) -> dict[str, float]:
    pairs = [(clip, model(torch.from_numpy(clip)[None]).x[0].numpy()) for clip in clips]
    scores = {
        "si_snr": [metrics.si_snr(*pair) for pair in pairs],
        "mel_distance": [metrics.mel_distance(*pair, config.model.sample_rate) for pair in pairs],
    }
    return {validation.key(name, config.model.bandwidths[-1]): float(np.mean(each)) for name, each in scores.items()}
