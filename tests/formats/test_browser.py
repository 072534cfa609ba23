"""The page in examples/browser, in headless Chromium. CODEC_REQUIRE_BROWSER=1 turns a missing tool into a failure."""

import base64
import http.client
import io
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

import codec
from codec.formats.onnx import write
from tests.support.cases import SPEECH, real_audio, relative_error
from tests.support.onnx_exports import assert_same_codes, model_named
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

SERVE = ROOT / "examples" / "browser" / "serve.py"
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *("--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"),
]
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not (chromium and shutil.which("npm")):
        (pytest.fail if os.environ.get("CODEC_REQUIRE_BROWSER") == "1" else pytest.skip)("needs chromium and npm")
    microphone = tmp_path_factory.mktemp("microphone") / "speech.wav"
    soundfile.write(microphone, *soundfile.read(SPEECH))
    with sync_playwright() as playwright:
        flags = [*FLAGS, f"--use-file-for-fake-audio-capture={microphone}"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@contextmanager
def page_of(browser, model, folder):
    write(model, folder)
    with subprocess.Popen([sys.executable, SERVE, folder, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline())[0]
            with browser.new_page() as page:
                errors, requests = [], []
                page.on("pageerror", lambda error: errors.append(error))
                page.on("request", lambda request: requests.append(request.url))
                page.goto(address)
                assert status(page).startswith("Choose a file")
                yield page
                assert not errors and all(url.removeprefix("blob:").startswith(address) for url in requests)
        finally:
            server.terminate()


def status(page):
    """The page's message once it has stopped working."""
    expect(page.locator("#status")).not_to_contain_text("…")
    return page.inner_text("#status")


def choose(page, name, content):
    page.set_input_files("#file", {"name": name, "mimeType": "audio/wav", "buffer": content})
    return status(page)


def wav_of(audio, rate):
    soundfile.write(file := io.BytesIO(), audio.T, rate, "FLOAT", format="WAV")
    return file.getvalue()


def saved_codes(page):
    with page.expect_download() as download:
        page.click("#save")
    saved = json.loads(download.value.path().read_text())
    return codec.Encoded(np.array(saved["codes"]), saved["length"], saved["scales"] and np.array(saved["scales"]))


def in_player(page, which):
    script = "async player => (await (await fetch(player.src)).bytes()).toBase64()"
    content = base64.b64decode(page.eval_on_selector(f"#{which} audio", script))
    return soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)[0].T


@pytest.mark.parametrize("name", ["causal", "like_48khz", "dac", "mimi", "spectral_stereo_fsq"])
def test_the_page_gives_pythons_codes_and_audio_at_each_bitrate(browser, tmp_path, name):
    model = model_named(name)
    with page_of(browser, model, tmp_path / "export") as page:
        choices = page.locator("#bitrates label")
        assert choices.count() == len(model.bandwidths)
        # A stream takes the first in two chunks, and the second is too short to start one.
        for length in (int(2.1 * model.sample_rate) + 3, 7):
            audio = 2 * real_audio(model.config, length)
            assert choose(page, "clip.wav", wav_of(audio[0], model.sample_rate)) == "Done."
            for index in (0, -1):
                choices.nth(index).click()
                assert status(page) == "Done."
                encoded = saved_codes(page)
                assert len(encoded.codes) == model.config.codebooks_at(model.bandwidths[index])
                assert relative_error(in_player(page, "decoded"), model.decode(encoded)) < 1e-4
            assert_same_codes(model, audio, encoded.codes[None])


def test_the_microphone_is_recorded_coded_and_played(browser, tmp_path):
    model = model_named("causal")
    with page_of(browser, model, tmp_path / "export") as page:
        page.locator("#bitrates label").last.click()
        page.click("#record")
        expect(page.locator("#record")).to_have_text("Stop")
        page.wait_for_timeout(2000)
        page.click("#record")
        assert status(page) == "Done."
        recorded = in_player(page, "original")
        assert recorded.std() > 1e-3
        assert_same_codes(model, recorded[None], saved_codes(page).codes[None])
        page.wait_for_function("document.querySelector('#decoded audio').played.length > 0")


@pytest.fixture(scope="module")
def demo(browser, tmp_path_factory):
    """One page for several tests, since loading it takes longer than they do."""
    with page_of(browser, model_named("causal"), tmp_path_factory.mktemp("demo") / "export") as page:
        yield page


def speech(samples):
    model = model_named("causal")
    return wav_of(real_audio(model.config, samples)[0], model.sample_rate)


def drop_during(page, work, name, content):
    """Drop a file as soon as the page's message begins with `work`."""
    script = """([work, name, content]) => {
      const [dataTransfer, status] = [new DataTransfer(), document.getElementById("status")];
      dataTransfer.items.add(new File([Uint8Array.fromBase64(content)], name));
      new MutationObserver((_, observer) => {
        if (!status.textContent.startsWith(work)) return;
        observer.disconnect();
        document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
      }).observe(status, { childList: true });
    }"""
    page.evaluate(script, [work, name, base64.b64encode(content).decode()])


@pytest.mark.parametrize("work", ["Reading", "Encoding", "Decoding", "Recording"])
def test_a_dropped_file_replaces_the_work_in_progress(demo, work):
    drop_during(demo, work, f"{work}.wav", speech(900))
    if work == "Recording":
        demo.click("#record")
        expect(demo.locator("#name")).to_have_text("Recording.wav", timeout=30_000)
    else:
        choose(demo, "first.wav", speech(20_000))
    assert (status(demo), demo.inner_text("#name"), demo.inner_text("#record")) == ("Done.", f"{work}.wav", "Record")
    assert saved_codes(demo).length == in_player(demo, "decoded").shape[1] == 900
    assert demo.is_enabled("#choose")


def test_the_page_shows_one_files_results_at_a_time(demo):
    choose(demo, "first.wav", speech(800))
    demo.evaluate("""() => {
      const text = (id) => document.getElementById(id).textContent;
      window.seen = new Set();
      new MutationObserver(() => result.hidden || seen.add(`${text("name")} ${text("duration")}`))
        .observe(document.body, { subtree: true, childList: true, attributes: true });
    }""")
    choose(demo, "second.wav", speech(1600))
    assert demo.evaluate("[...seen]") == ["second.wav 0.2 s"]
    assert "holds no audio" in choose(demo, "third.wav", b"text") and demo.is_hidden("#result")


@pytest.mark.parametrize("channels", [3, 8])
def test_every_channel_is_in_the_mix(demo, channels):
    audio = real_audio(model_named("causal").config, 800, channels)[:, 0] * np.arange(channels)[:, None] / channels
    assert choose(demo, "many.wav", wav_of(audio, model_named("causal").sample_rate)) == "Done."
    assert relative_error(in_player(demo, "original")[0], audio.mean(0)) < 1e-4


def test_names_stay_text_and_bad_or_long_files_get_a_message(browser, tmp_path):
    model, name = model_named("dac"), "<img src=x onerror=alert(1)>.wav"
    with page_of(browser, model, tmp_path / "export") as page:
        assert choose(page, name, b"no audio") == f"{name} holds no audio that this browser can read."
        # Stereo at another rate, for a mono model that can neither stream nor cut segments.
        assert "first 20 s" in choose(page, name, wav_of(np.full((2, 21 * 11025), 0.1), 11025))
        assert saved_codes(page).length == 20 * model.sample_rate
        assert page.inner_text("#name") == name and page.locator("img").count() == 0


def test_the_server_gives_only_the_page_and_the_export_and_only_to_this_machine(browser, tmp_path):
    with page_of(browser, model_named("spectral"), tmp_path / "export") as page:

        def answer(path, **headers):
            with closing(http.client.HTTPConnection(urlsplit(page.url).netloc)) as connection:
                connection.request("GET", path, headers=headers)
                return connection.getresponse().status

        (tmp_path / "notes.json").write_text("{}")
        assert [answer(path) for path in ("/model/codec.json", "/model/../notes.json", "/serve.py")] == [200, 404, 404]
        assert answer("/model/codec.json", Host="elsewhere.test") == 403
    refusal = subprocess.run([sys.executable, SERVE, tmp_path], capture_output=True, text=True)
    assert refusal.returncode == 1 and "is not an ONNX export" in refusal.stderr
