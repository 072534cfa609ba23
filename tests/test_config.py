import pytest

from codec import CodecError
from codec.config import Config, dump, preset_names, resolve
from codec.config.resolve import flatten


def test_every_preset_resolves_and_survives_a_dump(tmp_path):
    assert preset_names() == ["demo", "encodec_24khz", "encodec_32khz", "encodec_48khz", "speech_16khz", "tiny"]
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
        ("model.strides=[4,", "Cannot read the value"),
        ("model.norm=group", "needs causal=false"),
        ("model.codebook_size=100", "Use 64 or 128"),
        ("model.bandwidths=[3,64]", "multiples of 2, up to 8"),
        ("data.clip_seconds=0.01", "fewer than the longest window"),
        ("optimizer.learning_rate=.nan", "finite number"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(CodecError) as error:
        resolve("tiny", [override])
    assert message in str(error.value)


def test_an_unknown_preset_lists_the_known():
    with pytest.raises(CodecError, match="The presets are demo, encodec_24khz"):
        resolve("dmeo")


def test_the_manual_names_every_key(request):
    manual = (request.config.rootpath / "docs" / "configuration.md").read_text()
    assert not [key for key in flatten(Config().model_dump()) if f"`{key}`" not in manual]
