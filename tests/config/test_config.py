from itertools import pairwise

import pytest

from codec import CodecError
from codec.config import Config, dump, preset_names, resolve
from codec.config.resolve import flatten


def test_every_preset_resolves_and_survives_a_dump(tmp_path):
    released = {"demo", "encodec_24khz", "encodec_32khz", "encodec_48khz", "speech_16khz", "tiny"}
    later = {"dac_16khz", "dac_24khz", "dac_44khz", "dac_tiny", "mimi", "mimi_tiny", "speech", "speech_quick"}
    assert {*preset_names()} == released | later | {"light_decoder"} | {
        f"finetune_{name}" for name in ("dac", "encodec", "mimi", "spectral", "speech")
    }
    for name in preset_names():
        (tmp_path / "dumped.yaml").write_text(dump(resolve(name)))
        assert resolve(tmp_path / "dumped.yaml") == resolve(name)


def test_demo_can_stream():
    model = resolve("demo").model
    assert model.causal and not model.loudness_scale and model.segment_seconds is None


def test_a_file_extends_a_preset_and_overrides_win(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "\ufeffextends: tiny\r\noptimizer:\r\n  learning_rate: 1e-4\r\ntrain: {steps: 5}\r\n"
    )
    config = resolve(tmp_path / "mine.yaml", ["train.steps=7", "model.decoder.lstm_layers=0"])
    assert (config.train.steps, config.optimizer.learning_rate, config.model.filters) == (7, 1e-4, 4)
    assert (config.model.decoder.filters, config.model.decoder.lstm_layers, config.model.lstm_layers) == (4, 0, 1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "Unknown key train.step. Did you mean steps?"),
        ("trian.steps=5", "Did you mean train?"),
        ("model.decoder.filter=5", "Did you mean filters?"),
        ("train.precision=float16", "train.precision='float16': Input should be 'float32', 'bfloat16' or 'float64'"),
        ("train.steps=-1", "train.steps=-1: Input should be greater than 0"),
        ("train.steps", "Write key=value"),
        ("model.strides=4", "should be a list"),
        ("data.speed=[0.9,1,1.1]", "The list should have at most 2 items, not 3"),
        ("model.strides=[4,", "Cannot read the value"),
        ("model.norm=group", "needs causal=false"),
        ("model.codebook_size=100", "multiples of 2.8"),
        ("model.bandwidths=[3,64]", "multiples of 2, up to 8"),
        ("data.clip_seconds=0.01", "fewer than the longest window"),
        ("optimizer.learning_rate=.nan", "finite number"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(CodecError) as error:
        resolve("tiny", [override])
    assert message in str(error.value)


def test_a_true_rate_is_shown_only_if_it_reads_differently():
    model = resolve("speech_quick", ["model.stride=321"]).model
    assert model.describe_bandwidths() == "1.5, 2.99 (-b 3), 5.98 (-b 6)"


def test_an_unknown_preset_lists_the_known():
    with pytest.raises(CodecError, match=r"The presets are .*demo, encodec_24khz"):
        resolve("dmeo")


def test_the_manual_names_every_key(request):
    manual = (request.config.rootpath / "docs" / "reference" / "configuration.md").read_text()
    assert not [key for key in flatten(Config().model_dump()) if f"`{key}`" not in manual]


BOMB = "a: &a [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"{name}: &{name} [{','.join([f'*{before}'] * 9)}]\n" for before, name in pairwise("abcdefghijkl")
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 5}\nmodel: {}\ntrain: {seed: 1}", "train is given twice, in lines 1 and 3"),
        ("train:\n  steps: 5\n  'steps': 6", "steps is given twice, in lines 2 and 3"),
        ("train: {steps: yes}", "train.steps='yes': Input should be a valid integer"),
        ("train: {steps: !!bool true}", "valid integer"),
        ("train: {steps: 1.5}", "valid integer"),
        ("train: {steps: 1:30}", "valid integer"),
        ("train: {steps: !!int many}", "not valid YAML"),
        ("model: {strides: [true, 4]}", "valid integer"),
        ("train: {steps: 1000000000000000000000}", "less than or equal to 2000000000"),
        ("train: {steps: " + "9" * 5000 + "}", "train.steps="),
        ("data: {gain_db: [0, 10000]}", "less than or equal to 200"),
        ("model: {bandwidths: [1e308]}", "less than or equal"),
        ("train: " + "[" * 100_000, "deeper than the limit of 32"),
        (BOMB, "more than the limit of 100,000 values"),
        ("train: &a {steps: *a}", "more than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_would_be_misread_or_never_end_is_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(CodecError) as error:
        resolve(tmp_path / "a.yaml")
    assert message in str(error.value) and len(str(error.value)) < 500


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train.steps", "0100", 100),
        ("train.steps", "1e5", 100_000),
        ("train.steps", "1_000", 1000),
        ("train.seed", "0x10", 16),
        ("model.channels", "2", 2),
        ("model.causal", "no", False),
        ("data.valid", "2024-13-45", "2024-13-45"),
        ("data.valid", "0100", "0100"),
        ("data.valid", "null", None),
        ("data.sources", "[1e5, no]", ["1e5", "no"]),
    ],
)
def test_the_key_says_what_a_value_means(tmp_path, key, text, value):
    section, name = key.split(".")
    (tmp_path / "a.yaml").write_text(f"extends: tiny\n{section}:\n  {name}: {text}\n")
    (tmp_path / "dumped.yaml").write_text(dump(resolve(tmp_path / "a.yaml")))
    for config in (resolve("tiny", [f"{key}={text}"]), resolve(tmp_path / "dumped.yaml")):
        assert flatten(config.model_dump(mode="json"))[key] == value


def test_anchors_and_merges_still_work(tmp_path):
    (tmp_path / "a.yaml").write_text("train: {<<: {steps: 1, seed: 3}, steps: &n 7, log_every: *n}")
    train = resolve(tmp_path / "a.yaml").train
    assert (train.steps, train.seed, train.log_every) == (7, 3, 7)
