"""The smallest run that has everything on disk, for the tests of what runs keep."""

import os
import signal

from codec.training.report.display import Display

RECIPE = """
extends: tiny
model: {filters: 2, strides: [20], residual_layers: 0, lstm_layers: 0, norm: none, padding: zero, bandwidths: [8]}
data: {valid_clips: 1}
discriminator: {start_step: null, windows: [64], filters: 2}
loss: {mel_windows: [64]}
train: {steps: 4, log_every: 1, checkpoint_every: 2, validate_every: 2, keep_checkpoints: 2}
mesh: {data: 1}
"""
LANGUAGE = ["lm.frames=2", "lm.embedding=8", "lm.width=8", "lm.layers=0", "optimizer.name=adam", "mesh.data=1"]
LANGUAGE += ["data.clip_seconds=0.1", "train.validate_every=0", "optimizer.learning_rate=0.03", "train.steps=30"]


def after_step(monkeypatch, step, action):
    advance = Display.advance

    def acting(self, done, metrics):
        advance(self, done, metrics)
        if done == step:
            action()

    monkeypatch.setattr(Display, "advance", acting)


def stop_after(monkeypatch, step, number=signal.SIGINT):
    after_step(monkeypatch, step, lambda: os.kill(os.getpid(), number))


class Killed(BaseException):
    """Ends a command with no chance to save."""


def kill():
    raise Killed
