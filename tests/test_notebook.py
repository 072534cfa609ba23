import nbclient
import nbformat
import pytest

from codec.formats import native
from tests.cases import LIKE_24KHZ, random_model


@pytest.mark.slow
def test_the_tour_runs(tmp_path, monkeypatch, request):
    native.save(random_model(LIKE_24KHZ), tmp_path / "model")
    monkeypatch.setenv("CODEC_MODEL", str(tmp_path / "model"))
    notebook = nbformat.read(request.config.rootpath / "examples" / "tour.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in data for data in shown) == 3
    assert sum("<audio" in data.get("text/html", "") for data in shown) == 4
