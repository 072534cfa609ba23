"""Any kept step is a model, and a model that has written something is never lost."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import codec
from codec import files
from codec.data import SAMPLE
from codec.evaluation import metrics
from codec.files import read_rows
from codec.runs import models
from codec.runs.folder import Record, Run
from tests.bitstream.test_packets import SMALL, fine_tuned, heard, sent
from tests.support.cases import SPEECH, disk_full_at, random_model, write_corpus
from tests.support.runs import LANGUAGE, Killed, after_step, kill, stop_after

RUN = Path("runs/a")


def fingerprint(source, **options):
    return codec.load(source, **options).fingerprint


def test_every_way_to_name_a_step_gives_its_model(recipe, ok, refused):
    ok("train", recipe, "train.steps=3", "train.keep_every=3")
    third = fingerprint(RUN)
    ok("train", RUN, "train.steps=4")
    assert third == fingerprint(RUN / "checkpoints" / "3") == fingerprint(RUN, step=3) != fingerprint(RUN)
    ok("train", RUN, "train.steps=10", "train.validate_every=0")
    assert third == fingerprint("runs/a@3") == fingerprint(f"runs/a/@{third}") and Run(RUN).steps() == [9, 10]
    assert [item.step for item in models.kept(Run(RUN))] == [9, 6, 3]
    assert f"runs/a@3  kept as {third}" in (listing := ok("info", RUN)) and "runs/a@10  checkpoint" in listing
    assert "has not kept step 5. It has " in refused("info", "runs/a@5")
    assert "is not a step" in refused("info", "runs/a@last") and "--init runs/a@3" in refused("train", "runs/a@3")
    ok("convert", "runs/a@3", "third")
    assert third == fingerprint("third") and "is not a run" in refused("info", "third@3")
    with pytest.raises(codec.CodecError, match="needs the folder of a run"):
        codec.load("third", step=3)


def test_the_best_model_outlives_a_collapse(recipe, ok, monkeypatch):
    ok("train", recipe, "train.steps=6")
    scores = models.scores(Run(RUN))
    step = min([2, 4, 6], key=scores.get)
    best = fingerprint(RUN, step=step)
    # A rate that ruins the model, in a later command, which has to find the score to beat.
    output = ok("train", RUN, "train.steps=14", "optimizer.learning_rate=3")
    scores = models.scores(Run(RUN))
    assert min(scores[later] for later in (8, 10, 12, 14)) > scores[step] and step not in Run(RUN).steps()
    assert best == fingerprint("runs/a@best") == fingerprint(RUN, step="best") == fingerprint(RUN, step=step)
    assert f"which is step {step}" in output and f"runs/a@{step}  best" in ok("info", RUN)

    distances = iter([0.1, 0.2])  # of the new step, and of the best so far when it is scored again
    monkeypatch.setattr(metrics, "mel_distance", lambda *_: next(distances))
    ok("train", RUN, "train.steps=16")
    assert fingerprint("runs/a@best") == fingerprint(RUN)


def test_a_file_decodes_with_its_own_model_and_language_model(recipe, ok):
    ok("train", recipe)
    ok("train-lm", SAMPLE, "-m", RUN, *LANGUAGE)
    ok("compress", SPEECH, "a.ecdc", "-m", RUN, "--lm")
    assert "entropy coded" in ok("info", "a.ecdc")
    ok("decompress", "a.ecdc", "before.wav", "-m", RUN)
    ok("train", RUN, "train.steps=12")
    ok("train-lm", SAMPLE, "-m", RUN, *LANGUAGE)
    assert "Warning: a.ecdc" not in ok("decompress", "a.ecdc", "after.wav", "-m", RUN / "model")
    assert Path("before.wav").read_bytes() == Path("after.wav").read_bytes()
    ok("compress", SPEECH, "again.ecdc", "-m", "runs/a@4", "--lm")
    assert Path("again.ecdc").read_bytes() == Path("a.ecdc").read_bytes()


def test_a_model_is_kept_even_if_training_has_replaced_it_since_it_was_loaded(recipe, ok):
    ok("train", recipe, "train.validate_every=0")
    model, audio = codec.load(RUN), codec.read_audio(SPEECH, 8000, 1)[:, :2000]
    ok("train", RUN, "train.steps=10")
    ok("compress", SPEECH, "heard.wav", "-m", RUN)
    assert not (RUN / "kept").exists(), "a round trip leaves nothing that needs the model"
    with disk_full_at(1000), pytest.warns(codec.errors.CodecWarning, match="could not be kept in its run"):
        model.compress(audio)
    data = model.compress(audio)
    np.testing.assert_array_equal(codec.load(RUN).decompress(data), model.decompress(data))
    assert fingerprint("runs/a@4") == model.fingerprint


def test_going_back_from_a_damaged_checkpoint_keeps_its_model(recipe, ok):
    ok("train", recipe, "train.validate_every=0")
    fourth = fingerprint(RUN)
    (RUN / "checkpoints" / "4" / "checkpoint.json").write_text("")
    assert "Resuming from step 2" in ok("train", RUN, "train.steps=3")
    assert fingerprint("runs/a@4") == fourth and "damaged checkpoint of step 4" in ok("info", RUN)


def test_a_command_that_died_before_its_export_is_completed_by_the_next(recipe, ok):
    ok("train", recipe, "train.steps=2")
    shutil.copytree(RUN / "model", "second")
    ok("train", RUN, "train.steps=4")
    fourth = fingerprint(RUN)
    shutil.copytree("second", RUN / "model", dirs_exist_ok=True)
    assert "already at step 4" in ok("train", RUN) and fingerprint(RUN) == fourth


class Lab:
    """One run, and what has been written with it. Each method is something that a user may do next."""

    def __init__(self, run, monkeypatch, draw):
        self.run, self.monkeypatch, self.draw = run, monkeypatch, draw
        self.files, self.tokens, self.writers = {}, {}, set()
        write_corpus(Path("audio"), ["0.wav"])

    def model(self):
        name = self.draw.choice([RUN, RUN, "runs/a@best", f"runs/a@{self.draw.choice(models.steps(Run(RUN)))}"])
        self.writers.add(fingerprint(name))
        return name

    def train(self):
        assert self.run("train", RUN)[0] == 0

    def extend(self):
        return self.run("train", RUN, f"train.steps={Run(RUN).steps()[-1] + self.draw.randint(3, 6)}")[0]

    def interrupt(self):
        with self.monkeypatch.context() as patch:
            stop_after(patch, Run(RUN).steps()[-1] + 1)
            assert self.extend() in (0, 130)

    def die(self):
        """Just before any one of the renames by which a file appears."""
        left, replace = [self.draw.randrange(25)], Path.replace

        def dying(path, target):
            left[0] -= 1
            return kill() if left[0] < 0 else replace(path, target)

        with self.monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Path, "replace", dying)
            patch.setattr(files.shutil, "rmtree", lambda *_, **__: None)
            after_step(patch, Run(RUN).steps()[-1] + 3, kill)
            self.extend()

    def compress(self):
        name, model = f"{len(self.files)}.ecdc", self.model()
        assert self.run("compress", "audio/0.wav", name, "-m", model)[0] == 0
        self.files[name] = self.decompressed(name, model)

    def tokenize(self):
        folder = self.draw.choice(["tokens-0", "tokens-1", "tokens-2"])
        write_corpus(Path("audio"), [f"{self.draw.getrandbits(30)}.wav"], self.draw.randrange(1, 100))
        assert self.run("tokenize", "audio", folder, "-m", RUN if Path(folder).exists() else self.model())[0] == 0
        for name, audio in self.detokenized(folder).items():
            self.tokens.setdefault(folder, {}).setdefault(name, audio)

    def decompressed(self, name, model):
        assert self.run("decompress", name, "out.wav", "-f", "-m", model)[0] == 0
        return soundfile.read("out.wav")[0]

    def detokenized(self, folder):
        model = codec.load(RUN, step=json.loads(Path(folder, "tokens.json").read_text())["model"])
        rows = read_rows(Path(folder, "index.jsonl"))
        return {r["name"]: model.decode(codec.Encoded(np.load(Path(folder, r["codes"])), r["length"])) for r in rows}

    def check(self):
        for name, audio in self.files.items():
            np.testing.assert_array_equal(self.decompressed(name, RUN), audio)
        for folder, recordings in self.tokens.items():
            np.testing.assert_equal(self.detokenized(folder), recordings)
        assert {item.fingerprint for item in models.kept(Run(RUN))} == self.writers


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_whatever_was_written_along_the_way_decodes_to_the_same_audio(recipe, run, ok, monkeypatch, seed):
    ok("train", recipe)
    lab = Lab(run, monkeypatch, draw := random.Random(seed))
    actions = [lab.train, lab.extend, lab.interrupt, lab.die, lab.compress, lab.tokenize] * 3
    draw.shuffle(actions)
    for action in [*actions, lab.extend, lab.extend]:
        action()
        lab.check()
    assert len(lab.writers) > 1 and len(Run(RUN).steps()) == 2 and fingerprint(RUN) not in lab.writers


def test_a_version_1_run_keeps_every_model_that_it_holds_and_its_architecture(recipe, ok, refused):
    ok("train", recipe, "train.validate_every=0")
    second, config = fingerprint("runs/a@2"), (RUN / "config.yaml").read_text()
    (RUN / "run.json").unlink()
    (RUN / "config.yaml").write_text(config.replace("padding: zero", "padding: reflect"))
    assert "model.padding (zero there, reflect here)" in refused("train", RUN, "train.steps=8")
    (RUN / "config.yaml").write_text(config)
    ok("train", RUN, "train.steps=8")
    assert fingerprint("runs/a@2") == second and "taken over from format version 1" in ok("info", RUN)


def test_other_validation_clips_do_not_cost_the_best_model(recipe, ok):
    ok("train", recipe, "--data", write_corpus(Path("a"), ["1.wav", "2.wav"]))
    best = fingerprint("runs/a@best")
    output = ok("train", RUN, "--valid", SAMPLE / "music", "train.steps=6")
    assert "1 recordings move between training and validation" in output
    assert [item.fingerprint for item in models.kept(Run(RUN))] == [best]


def test_a_kept_model_that_has_lost_its_weights_is_kept_again(recipe, ok):
    ok("train", recipe, "train.keep_every=4")
    (weights,) = RUN.glob("kept/*/model.safetensors")
    weights.unlink()
    ok("compress", SPEECH, "a.ecdc", "-m", RUN)
    assert weights.exists()


@pytest.fixture
def untrained_run(tmp_path, monkeypatch):
    """A run at step 1000. Step 500 has other codebooks, and step 700 only other weights. Gives the models by step."""
    monkeypatch.chdir(tmp_path)
    by_step = {500: random_model(SMALL, 1), 700: random_model(SMALL), 1000: fine_tuned(random_model(SMALL))}
    RUN.mkdir(parents=True)
    Run(RUN).write_record(Record(began_from="random weights", config={}))
    models.save(by_step[1000], 1000, RUN / "model")
    models.save(by_step[1000], 1000, RUN / "best", models.Score(1.0, "clips"))
    for step in (500, 700):
        name = f"{step}-{by_step[step].fingerprint}"
        (RUN / "kept").mkdir(exist_ok=True)
        models.save(by_step[step], step, RUN / "kept" / name)
    return by_step


def test_a_model_that_was_put_inside_a_run_is_known_by_its_content(untrained_run):
    early, latest = untrained_run[500], untrained_run[1000].fingerprint
    (RUN / "checkpoints").mkdir()
    names = ["kept/early-best", "kept/1000", f"kept/1000-{latest}", "best/early", "checkpoints/1000", "model/early"]
    for name in names:
        folder = early.save(RUN / name)
        assert fingerprint(folder) == fingerprint(folder / "model.safetensors") == early.fingerprint, name
    shutil.rmtree(RUN / "best")
    assert fingerprint(early.save(RUN / "best")) == early.fingerprint
    assert codec.load(RUN / "kept" / f"500-{early.fingerprint}").run_link.step == 500


def test_packets_are_decoded_by_the_step_of_the_run_that_sent_them(untrained_run):
    whole = {step: sent(model, 3 * SMALL.hop) for step, model in untrained_run.items()}
    expected = np.concatenate([heard(untrained_run[step], own)[0] for step, own in whole.items()])
    np.testing.assert_array_equal(heard(codec.load(RUN), whole.values())[0], expected)
    with pytest.warns(codec.errors.CodecWarning, match="other weights"):
        assert not np.array_equal(heard(codec.load(RUN, step=1000), [whole[700]])[0], expected[120:240])


def test_the_name_in_the_error_for_packets_loads_their_model(untrained_run):
    sender = untrained_run[500]
    with pytest.raises(codec.CodecError, match="RUN@") as refusal:
        heard(untrained_run[1000], sent(sender, SMALL.hop))
    name = re.search(r"RUN(@\S+)", str(refusal.value))[1]
    name_in_version_1 = f"@{sender.fingerprint.codebooks[:8]}"
    assert fingerprint(f"{RUN}{name}") == fingerprint(f"{RUN}{name_in_version_1}") == sender.fingerprint
    with pytest.raises(codec.CodecError, match="no model with the fingerprint 12345678"):
        codec.load(f"{RUN}@12345678")
