import re

import nbclient
import nbformat
import pytest

from codec.formats import native
from tests.support.cases import LIKE_24KHZ, random_model


def test_nnx_works_beside_the_jax_that_is_installed():
    from flax import nnx

    assert nnx.split(nnx.Dropout(0.5))


@pytest.mark.slow
def test_the_tour_runs(tmp_path, monkeypatch, request):
    native.save(random_model(LIKE_24KHZ), tmp_path / "model")
    monkeypatch.setenv("CODEC_MODEL", str(tmp_path / "model"))
    notebook = nbformat.read(request.config.rootpath / "examples" / "tour.ipynb", 4)
    (tmp_path / "examples").mkdir()
    nbclient.execute(notebook, cwd=tmp_path / "examples", timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data", {}) for output in outputs]
    assert sum("image/png" in data for data in shown) == 4
    assert sum("<audio" in data.get("text/html", "") for data in shown) == 4

    (bar,) = (data["text/html"] for data in shown if "<progress" in data.get("text/html", ""))
    assert 'value="100" max="100"' in bar and "hiss" in bar
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Training on 8 arrays" in printed and "\x1b" not in printed and "same codes: True" in printed
    norms = [float(norm) for norm in re.findall(r"gradient norm of the \w+: (\S+)", printed)]
    assert len(norms) == 2 and all(norm > 0 for norm in norms)
