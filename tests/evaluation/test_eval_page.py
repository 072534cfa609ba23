"""The page that `codec eval` writes, in headless Chromium."""

import pytest
import soundfile
from playwright.sync_api import expect

import codec
from codec.cli import main
from tests.formats.test_browser import browser  # noqa: F401
from tests.support.cases import SPEECH

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (source := folder / "source").mkdir()
    speech = codec.read_audio(SPEECH, 16000, 1)[0]
    soundfile.write(source / "a.wav", speech[:80000], 16000)
    soundfile.write(source / "b.wav", speech[80000:], 16000)
    (source / "<i>broken.wav").write_bytes(b"RIFF")
    with pytest.raises(SystemExit, match="0"):
        main(["eval", str(source), *(f"--decoded={source}@{kbps}" for kbps in (1.5, 8, 16)), f"--out={folder / 'out'}"])
    return (folder / "out" / "report.html").as_uri()


@pytest.fixture
def page(browser, address):  # noqa: F811
    with browser.new_page(viewport={"width": 375, "height": 700}) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        yield page
        assert not errors


def order(page):
    return page.locator(".label").all_text_contents()


def players(page, fields):
    return page.eval_on_selector_all("audio", f"all => all.map(player => {fields}.map(field => player[field]))")


def test_opus_is_captioned_with_the_rate_that_it_plays(page):
    floor = page.locator("tr:has(th:has-text('libopus')) + tr td").nth(1).inner_text().strip()
    assert float(floor) > 3 and f"Opus, {floor} kbps" in order(page) and "Opus, 1.5 kbps" not in order(page)


def test_all_players_look_alike_in_blind_mode(page):
    page.eval_on_selector("audio", "player => Object.assign(player, {muted: true, volume: 0.3, currentTime: 2})")
    page.check("#blind")
    assert {tuple(state) for state in players(page, ["muted", "volume", "currentTime"])} == {(False, 1, 0)}
    assert page.locator(".label:visible, img:visible, table:visible").count() == 0


def test_the_blind_order_survives_and_can_be_revealed(page, address):
    plain = order(page)
    page.check("#blind")
    blind = order(page)
    assert blind != plain and sorted(blind) == sorted(plain)
    page.reload()
    assert order(page) == blind and page.locator(".label:visible").count() == 0
    page.goto("about:blank"), page.go_back()
    assert order(page) == blind and page.is_checked("#blind")
    page.click("text=Reveal all")
    assert page.locator(".label:visible").count() == len(blind)
    page.uncheck("#blind")
    assert order(page) == blind and page.locator(".letter:visible").count() == len(blind)
    page.reload()
    assert order(page) == plain
    page.goto(f"{address}#blind")
    expect(page.locator("#blind")).to_be_checked()
    assert order(page) == blind and page.locator(".label:visible").count() == 0


def test_a_second_version_takes_over_at_the_same_position(page):
    first, second = (page.locator("audio").nth(number) for number in (0, 1))
    page.click("h1")  # A page may play only after the user has touched it.
    first.evaluate("player => { player.currentTime = 2; player.playbackRate = 0.1; return player.play() }")
    second.evaluate("player => { player.playbackRate = 0.1; return player.play() }")
    (paused, left_at), (also_paused, position) = players(page, ["paused", "currentTime"])[:2]
    assert paused and not also_paused and left_at >= 2 and position == pytest.approx(left_at, abs=0.5)


def test_on_a_phone_the_labels_of_a_scrolled_table_stay_and_unread_files_are_listed(page):
    table = page.locator(".scroll").first
    assert table.evaluate("table => { table.scrollLeft = 9999; return table.scrollLeft }") > 100
    for label in table.locator("td:first-child, th span").all():
        box = label.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 375
    assert "<i>broken.wav" in page.inner_text("li")
