"""Hub ids, with the hub's own client and a mock of the hub on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import ModelCard, constants

import codec
from codec.wav2vec2 import loading
from tests.support.cases import random_model
from tests.support.teachers import write_teacher
from tests.tokens.test_tokenize import CONFIG


class Hub(BaseHTTPRequestHandler):
    """Serves the files in hub/OWNER/NAME/REVISION. As a proxy, it refuses every tunnel."""

    def do_HEAD(self):
        owner, name, _, revision, *rest = self.path.strip("/").split("/")
        revision = self.server.commits.get(revision, revision)
        self.server.commits[commit := hashlib.sha1(revision.encode()).hexdigest()] = revision
        path = Path("hub", owner, name, unquote(revision), *rest)
        content = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if path.is_file() else 404)
        self.send_header("X-Error-Code", "" if path.is_file() else "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        self.wfile.write(content[: 10 if self.path.endswith(self.server.cuts) else None])

    def do_CONNECT(self):
        self.send_error(403)

    def log_message(self, *_):
        pass


def use_hub(monkeypatch, address):
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    huggingface_hub.close_session()  # A new session reads the proxy's settings.


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.cuts = {}, ()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        use_hub(monkeypatch, f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def published(place):
    (folder := Path("hub/anna/codec", place)).parent.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.mark.parametrize(
    ("source", "place"),
    [
        ("anna/codec@v1.0", "v1.0"),
        ("anna/codec/small/16khz", "main/small/16khz"),
        ("anna/codec/small@v2", "v2/small"),
        ("anna/codec@v2/small", "v2/small"),
        ("anna/codec@refs/pr/7", "refs/pr/7"),
        ("anna/codec@try%2Fthis", "try/this"),
    ],
)
def test_a_revision_and_a_subfolder_choose_the_model(source, place):
    random_model(CONFIG, 1).save(published("main")), random_model(CONFIG).save(published(place))
    assert codec.load(source).fingerprint == random_model(CONFIG).fingerprint


def test_so_they_do_for_a_teacher_or_a_recogniser_and_a_card_names_the_repository(ok):
    write_teacher(published("v2/teacher")), random_model(CONFIG).save(published("v2/small"))
    assert loading.load("anna/codec/teacher@v2").layers == 2
    (published("v2/small") / "README.md").write_text("---\nlicense: mit\nbase_model: ben/older\n---\n")
    ok("convert", "anna/codec/small@v2", "out")
    card = ModelCard.load("out/README.md")
    assert card.data.base_model == "anna/codec" and "from anna/codec/small@v2," in card.text
    assert card.data.license == codec.load("out").credit()["license"] == "mit"


def test_a_missing_path_in_a_local_folder_is_not_sent_to_the_hub(hub):
    Path("runs").mkdir()
    for source in ("runs/a", "runs/a/best", "runs/a@5", "anna/codec/model.pth", "anna/codec/../other"):
        with pytest.raises(codec.CodecError, match="does not exist"):
            codec.load(source)
    assert not hub.commits


def test_behind_a_proxy_that_refuses_the_cache_serves(hub, monkeypatch):
    random_model(CONFIG).save(published("v2/small")), codec.load("anna/codec/small@v2")
    monkeypatch.setenv("no_proxy", ""), monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{hub.server_port}")
    use_hub(monkeypatch, f"https://127.0.0.1:{hub.server_port}")
    model = codec.load("anna/codec/small@v2")
    assert model.fingerprint == random_model(CONFIG).fingerprint and model.language_models.newest is None
    with pytest.raises(codec.CodecError, match=r"anna/codec/small is not a local path.*403"):
        codec.load("anna/codec/small")


def test_a_download_that_keeps_being_cut_is_one_message(hub, refused):
    random_model(CONFIG).save(published("main"))
    hub.cuts = ".safetensors"
    assert "model.safetensors could not be downloaded from anna/codec: " in refused("info", "anna/codec")
    hub.cuts = ()
    assert codec.load("anna/codec").fingerprint == random_model(CONFIG).fingerprint
