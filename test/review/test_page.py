"""The review page in Chromium, served over HTTP and opened from a file."""

import shutil
import threading
from http.client import HTTPConnection

import pytest
from playwright.sync_api import expect, sync_playwright

from calib_perception.recorder.marks import Marks
from calib_perception.recorder.store import list_finished_clips
from calib_perception.review.collection import find_clips
from calib_perception.review.server import ReviewServer
from calib_perception.utils.files import lock_directory

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


@pytest.fixture
def page():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        page, errors = browser.new_context().new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        local_prefixes = "file:", "http://127.0.0.1:", "data:", "blob:"
        page.on("request", lambda r: r.url.startswith(local_prefixes) or errors.append(r.url))
        yield page
        browser.close()
    assert not errors


@pytest.fixture
def server(clips):
    with ReviewServer(find_clips(clips)) as review_server:
        threading.Thread(target=review_server.serve_forever, args=[0.01], daemon=True).start()
        yield review_server
        review_server.shutdown()


def press_keys(page, *keys):
    for key in keys:
        expect(page.locator("#position")).to_contain_text("of 6")
        page.keyboard.press(key)


def wait_until_saved(page):
    expect(page.locator("#status")).to_have_text("Saved in the clip.", timeout=15_000)


def download_marks(page):
    with page.expect_download() as download:
        page.click("#download")
    return download.value.path()


def load_all_marks(clips):
    """Return each clip's marks, in the page's order."""
    return [Marks.load(clip.path) for clip in find_clips(clips)]


def test_page_sorts_filters_seeks_and_marks_clips(page, server, clips):
    mild, fault, severe = list_finished_clips(clips)
    page.goto(server.url)
    expect(page.locator("#clips b")).to_have_text(["1.00", "0.70", "0.40"])
    expect(page.locator("#position")).to_have_text("0.3 s, frame 4 of 6")
    expect(page.locator("#reasons li")).to_have_text("point_loss</script><img src=x> odd")
    expect(page.locator("#sensors svg image")).to_have_count(2)
    expect(page.locator("#sensors text")).to_have_text(["car 0.90", "<b>van</b> 0.50", "car 0.99"])
    assert page.locator("#sensors .ellipse").first.bounding_box()["width"] > 1
    assert page.locator("img").count() == 0

    screenshot = page.locator("#sensors").screenshot()
    press_keys(page, "ArrowLeft", "ArrowLeft")
    expect(page.locator("#position")).to_have_text("0.1 s, frame 2 of 6")
    assert page.locator("#sensors").screenshot() != screenshot
    press_keys(page, "f", "k", "d")
    page.select_option("#filter", "entropy")
    expect(page.locator("#clips li")).to_have_count(2)
    expect(page.locator("#title")).to_have_text(severe.name)
    wait_until_saved(page)
    assert [*map(Marks.load, (fault, severe, mild))] == [
        Marks("keep", (1,)),
        Marks("discard"),
        Marks(),
    ]
    page.reload()
    expect(page.locator("#clips i")).to_have_text(["keep", "discard", ""])


def test_failed_save_is_shown_as_unsaved(page, server, clips):
    page.goto(server.url)
    press_keys(page, "ArrowRight")
    shutil.rmtree(list_finished_clips(clips)[1])
    press_keys(page, "k", "k")
    expect(page.locator("#status")).to_contain_text("The marks of 1 clip are not saved")
    expect(page.locator("#clips .unsaved")).to_have_count(1)
    assert load_all_marks(clips) == [Marks("keep"), Marks()]


def test_pending_save_warns_on_unload_and_completes(page, server, clips):
    page.goto(server.url)
    press_keys(page, "k")
    wait_until_saved(page)
    with lock_directory(list_finished_clips(clips)[2]):  # the server waits for this lock
        press_keys(page, "d")
        expect(page.locator("#status")).to_have_text("Saving the marks of 1 clip…")
        with page.expect_event("dialog") as dialog:
            page.close(run_before_unload=True)
        assert dialog.value.type == "beforeunload"
        dialog.value.dismiss()
    wait_until_saved(page)
    assert load_all_marks(clips) == [Marks("keep"), Marks("discard"), Marks()]


def test_offline_marks_are_retried_and_downloadable(page, server, clips, command, tmp_path):
    copy = shutil.copytree(clips, tmp_path / "copy")
    page.goto(server.url)
    press_keys(page, "ArrowRight")
    page.context.set_offline(True)
    press_keys(page, "k")
    expect(page.locator("#status")).to_contain_text("not saved")
    command("review", copy, "--marks", download_marks(page))
    page.context.set_offline(False)
    wait_until_saved(page)
    assert load_all_marks(clips) == load_all_marks(copy) == [Marks("keep"), Marks(), Marks()]


def test_second_served_tab_merges_and_reports_conflict(page, server, clips):
    (second_tab := page.context.new_page()).goto(server.url)
    page.goto(server.url)
    press_keys(page, "f", "k", "k")
    wait_until_saved(page)
    press_keys(second_tab, "ArrowLeft", "f", "ArrowDown", "d")
    expect(second_tab.locator("#notices")).to_contain_text("stays keep")
    expect(second_tab.locator("#clips i")).to_have_text(["keep", "keep", ""])
    assert load_all_marks(clips) == [Marks("keep", (2, 3)), Marks("keep"), Marks()]
    press_keys(second_tab, "ArrowUp", "d")
    wait_until_saved(second_tab)
    assert load_all_marks(clips)[1] == Marks("discard")


def test_static_page_marks_persist_across_tabs_and_regeneration(page, command, clips, tmp_path):
    command("review", clips, "-o", tmp_path / "page")
    url = (tmp_path / "page/index.html").as_uri()
    (second_tab := page.context.new_page()).goto(url)
    page.goto(url)
    press_keys(page, "k")
    expect(second_tab.locator("#clips i")).to_have_text(["keep", "", ""])
    press_keys(second_tab, "ArrowDown", "d")
    shutil.rmtree(tmp_path / "page")
    command("review", clips, "-o", tmp_path / "page")
    page.reload()
    expect(page.locator("#clips i")).to_have_text(["keep", "discard", ""])
    command("review", clips, "--marks", download_marks(page))
    assert load_all_marks(clips) == [Marks("keep"), Marks("discard"), Marks()]


def test_reimport_keeps_newer_marks_and_applies_new_edits(
    page, server, command, clips, tmp_path, caplog
):
    command("review", clips, "-o", tmp_path / "page")
    page.goto((tmp_path / "page/index.html").as_uri())
    press_keys(page, "d", "k", "d")
    command("review", clips, "--marks", download_marks(page))
    (served_tab := page.context.new_page()).goto(server.url)
    press_keys(served_tab, "k", "f")
    wait_until_saved(served_tab)
    press_keys(page, "k")
    command("review", clips, "--marks", download_marks(page))
    assert load_all_marks(clips) == [Marks("keep"), Marks("keep", (3,)), Marks("keep")]
    (conflict,) = (line for line in caplog.messages if line.startswith("conflict"))
    assert f"discard for {find_clips(clips)[0].name}" in conflict


@pytest.mark.parametrize("is_opened", [False, True])
def test_typing_in_the_filter_triggers_no_shortcut(page, server, clips, is_opened):
    page.goto(server.url)
    press_keys(page, "ArrowRight")
    page.click("#filter") if is_opened else page.focus("#filter")
    page.keyboard.type("point dkf", delay=20)
    page.keyboard.press("Enter")
    expect(page.locator("#clips i")).to_have_text([""])
    press_keys(page, "k")
    wait_until_saved(page)
    assert load_all_marks(clips) == [Marks("keep"), Marks(), Marks()]


def test_export_contains_only_selected_frames_of_kept_clips(page, server, command, clips, tmp_path):
    page.goto(server.url)
    press_keys(page, "ArrowLeft", "f", "ArrowLeft", "f")
    expect(page.locator("#selection")).to_have_text("Exports 2 chosen")
    press_keys(page, "ArrowDown", "d")
    wait_until_saved(page)
    press_keys(page, "ArrowUp", "f")
    expect(page.locator("#status")).to_contain_text("This clip is discarded")
    assert load_all_marks(clips) == [Marks("keep", (1, 2)), Marks("discard"), Marks()]
    assert ": 2 frames" in command("review", clips, "--export", tmp_path / "frames")


def test_invalid_review_json_affects_only_its_clip(page, server, command, clips, tmp_path):
    mild, fault, severe = list_finished_clips(clips)
    (fault / "review.json").touch()
    (severe / "review.json").write_text("{keep")
    Marks("keep").save(mild)
    assert ": 1 frames" in command("review", clips, "--export", tmp_path / "frames")
    page.goto(server.url)
    expect(page.locator("#notices li")).to_have_count(2)
    press_keys(page, "k", "d")
    wait_until_saved(page)
    assert load_all_marks(clips) == [Marks("keep"), Marks("discard"), Marks("keep")]
    assert [path.read_text() for path in clips.rglob("review.invalid*")] == ["{keep"]


def test_static_page_marks_persist_across_reload_and_import(page, command, clips, tmp_path):
    command("review", clips, "-o", tmp_path / "page")
    page.context.set_offline(True)
    page.goto((tmp_path / "page/index.html").as_uri())
    press_keys(page, "d", "k")
    page.reload()
    expect(page.locator("#clips i")).to_have_text(["discard", "keep", ""])
    output = command("review", clips, "--marks", download_marks(page), "--export", tmp_path / "k")
    assert "marks of 2 clips" in output
    assert len(list(tmp_path.glob("k/velodyne/*"))) == 1


def test_server_binds_loopback_and_validates_requests(server, clips):
    def request_status(method, path, body=None):
        connection = HTTPConnection(*server.server_address)
        connection.request(method, path, body)
        return connection.getresponse().status

    root, keep = f"/{server.secret}/", '{"verdict": "keep"}'
    assert server.server_address[0] == "127.0.0.1"
    statuses = [request_status("GET", root + path) for path in ("", "2.js", "3.js", "../0.js")]
    assert statuses == [200, 200, 404, 404]
    assert [request_status("GET", "/"), request_status("PUT", "/guess/0.marks", keep)] == [404, 404]
    assert {
        request_status("PUT", root + "0.marks", body) for body in ("", "[]", '{"verdict": 1}')
    } == {400}
    assert not list(clips.rglob("review.json"))
    assert request_status("PUT", root + "0.marks", keep) == 200
    assert Marks.load(list_finished_clips(clips)[1]) == Marks("keep")
    mild, _, severe = list_finished_clips(clips)
    shutil.rmtree(severe)
    mild.rename(severe)
    assert request_status("PUT", root + "1.marks", keep) == 500, "another clip now has that name"
