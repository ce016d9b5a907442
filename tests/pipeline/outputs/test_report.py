"""The reports as rendered by a browser."""

import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageColor

from pipeline.metrics import Scoreboard
from pipeline.outputs import OutputDirectory, report
from pipeline.reports.figures import get_label_color
from pipeline.reports.training_report import write_training_report

webdriver = pytest.importorskip("selenium.webdriver")

HTML = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'<!--&amp;"
CLOSING = f"</template></script></td>{HTML}"


@pytest.fixture(scope="module")
def browser():
    binary, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    disabled_features = ("gpu", "quic", "background-networking", "component-update", "sync")
    for flag in (
        "headless",
        "no-first-run",
        "window-size=1360,1600",
        *(f"disable-{name}" for name in disabled_features),
    ):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
            yield chrome


@pytest.fixture
def open_page(browser):
    """Opens a page, and checks after the test that it requested no other URL and logged no error."""
    pages = set()

    def load_page(path):
        browser.get("about:blank")
        for log in ("performance", "browser"):
            browser.get_log(log)
        pages.add(path.as_uri())
        browser.get(path.as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    yield load_page
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url for url in urls if not url.startswith("data:")} == pages
    assert browser.get_log("browser") == []


def get_texts(elements):
    return [element.text for element in elements]


def capture_screenshot(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot_as_png)).convert("RGB")).astype(int)


def test_the_slider_moves_and_the_outline_lies_on_the_lesion(tmp_path, open_page, make_case, ct):
    with OutputDirectory(tmp_path, label_names={1: "tumour"}) as directory:
        directory.add_case(make_case("a"), *ct)
        find = open_page(directory.close())
    visible = ".stack figure:not([hidden])"
    assert get_texts(find(f"{visible} figcaption")) == ["Axial 5 of 20"]
    assert {letter.get_attribute("class"): letter.text for letter in find(f"{visible} b")} == dict(
        zip(("top", "right", "bottom", "left"), "ALPR", strict=True)
    )
    screenshot = capture_screenshot(find(f"{visible} svg")[0])
    outline = np.argwhere(screenshot[..., 2] - screenshot[..., 0] > 100) / screenshot.shape[:2] * (50, 60)
    assert [*outline.min(axis=0), *outline.max(axis=0)] == pytest.approx([6, 5, 16, 25], abs=0.5)

    find(".stack input")[0].send_keys(webdriver.Keys.ARROW_LEFT)
    assert get_texts(find(f"{visible} figcaption")) == ["Axial 4 of 20"]
    assert np.ptp(capture_screenshot(find(f"{visible} svg")[0]), axis=2).max() < 10
    assert get_texts(find("h4")) == ["Lesion 1: tumour", "Lesion 2: tumour"]


def test_refused_and_doubtful_cases_come_first_and_columns_sort(tmp_path, open_page, make_case, ct):
    scan, mask = ct
    with OutputDirectory(tmp_path, label_names={1: "tumour"}) as directory:
        directory.add_case(make_case("p10"), scan, mask * 0 + 1)
        directory.add_case(make_case("p2"), scan, mask)
        directory.add_case(make_case("unsure"), scan, mask * 0, quality_warnings=["The model is unsure."])
        directory.reject_case("wrong", "scans/wrong", "It is an MR.")
        find = open_page(directory.close())
    assert get_texts(find("td.name")) == ["wrong", "unsure", "p2", "p10"]
    assert get_texts(find("#detail .notice")) == ["The model is unsure."]

    (volume,) = [button for button in find("#cases th button") if button.text == "Volume (mL)"]
    volume.click()
    assert get_texts(find("td.name")) == ["unsure", "p2", "p10", "wrong"]
    volume.click()
    assert get_texts(find("td.name")) == ["p10", "p2", "unsure", "wrong"]
    find("td.name")[2].click()
    find("tr[aria-current]")[0].send_keys(webdriver.Keys.ARROW_DOWN)
    assert get_texts(find("#detail .notice")) == ["It is an MR."]


def test_a_photos_overlay_switches_off_beside_its_map_of_widths(tmp_path, open_page, make_case, photo):
    with OutputDirectory(tmp_path, label_names={1: "vessel"}) as directory:
        directory.add_case(make_case("eye"), *photo)
        find = open_page(directory.close())

    def get_vessel_color(index):
        screenshot = capture_screenshot(find("#detail svg")[index])
        return screenshot[len(screenshot) * 23 // 80, screenshot.shape[1] // 2].tolist()

    assert get_vessel_color(0) == pytest.approx(ImageColor.getrgb(get_label_color(1)), abs=50)
    find(".switch")[0].click()
    assert get_vessel_color(0) == pytest.approx([200, 60, 40], abs=3)
    (bar,) = [bar for bar in find(".bars div") if bar.text.split("\n") == ["100%", "5 to 7.5 px"]]
    assert get_vessel_color(1) == pytest.approx(
        capture_screenshot(bar.find_element("css selector", "i"))[40, 40].tolist(), abs=2
    )


def test_html_in_names_is_escaped(tmp_path, browser, open_page, make_case, ct):
    with OutputDirectory(tmp_path, label_names={1: CLOSING, 2: "node"}, notices=[CLOSING]) as directory:
        directory.add_case(make_case(HTML), *ct, quality_warnings=[CLOSING])
        directory.reject_case(CLOSING, CLOSING, CLOSING)
        find = open_page(directory.close())
    assert get_texts(find("td.name")) == [CLOSING, HTML]
    assert get_texts(find(".notice")) == [CLOSING, CLOSING]
    assert get_texts(find("h4"))[0] == f"Lesion 1: {CLOSING}"
    find("td.name")[0].click()
    assert get_texts(find("#detail h2")) == [f"{CLOSING} refused"]
    assert (browser.title, len(find("img")), len(find("script"))) == ("Segmentation report", 0, 1)


def test_evaluation_shows_scores_false_negatives_and_false_positives(tmp_path, open_page, make_case, ct):
    scan, reference = ct
    mask = np.roll(reference, 5, axis=0)
    board = Scoreboard({1: "tumour"}, split="val")
    with OutputDirectory(tmp_path, label_names={1: "tumour"}) as directory:
        directory.add_case(
            make_case("a"), scan, mask, reference=reference, scores=board.add("a", "a", mask, reference, scan)
        )
        find = open_page(directory.close(board.write(tmp_path)))
    assert "0.720\nmean Dice" in get_texts(find(".tile"))
    assert get_texts(find("h2"))[0] == "Scores on validation cases"
    assert get_texts(find(".legend span")) == ["Outline of the prediction", "False negative", "False positive"]
    screenshot = capture_screenshot(find(".panel")[1].find_element("css selector", "svg"))
    false_negative, true_positive, false_positive = screenshot[
        len(screenshot) * 7 // 50, screenshot.shape[1] * np.array([6, 22, 29]) // 60
    ]
    assert false_negative[2] - false_negative[0] > 100
    assert false_positive[0] - false_positive[2] > 100
    assert np.ptp(true_positive) < 10


def test_page_size_is_bounded_and_only_the_open_case_is_rendered(tmp_path, open_page, make_case, ct, monkeypatch):
    monkeypatch.setattr(report, "MAX_FIGURE_BYTES", 300_000)
    with OutputDirectory(tmp_path, label_names={1: "tumour"}) as directory:
        for index in range(25):
            directory.add_case(make_case(f"p{index}"), *ct)
        find = open_page(directory.close())
    assert (tmp_path / "report.html").stat().st_size < 300_000 + 25 * 8000
    find("td.name")[-1].click()
    assert get_texts(find("#detail h2")) == ["p24 ok"]
    assert 3 < len(find("image")) == len(find("#detail image")) < 26


def test_the_training_report_has_curves_overlays_and_the_plan(tmp_path, open_page, ct, photo):
    steps = [{"step": n, "seconds": n / 10, "loss": 1 / n, "learning_rate": 1e-3} for n in range(1, 1201)]
    write_training_report(
        tmp_path / "training.html",
        plan={"labels": [CLOSING], "network": {"width": 16}, "window": None},
        history={"steps": steps, "validation": [{"step": 1200, "seconds": 120, "dice": 0.8123}]},
        examples=[(CLOSING, *ct, ct[1]), ("eye", *photo, photo[1]), ("healthy", ct[0], 0 * ct[1], 0 * ct[1])],
    )
    find = open_page(tmp_path / "training.html")
    assert get_texts(find(".tile strong")) == ["0.812", "1200", "2.00"]
    assert get_texts(find(".charts h4")) == ["Training loss", "Validation Dice", "Learning rate"]
    assert [chart.get_property("naturalWidth") > 0 for chart in find(".charts img")] == [True] * 3
    assert get_texts(find("figcaption")) == [f"{CLOSING}: axial 5 of 20", "eye", "healthy: axial 11 of 20"]
    assert get_texts(find(".properties div"))[:2] == [f"Labels\n{CLOSING}", "Network width\n16"]


def test_a_training_of_no_steps_still_has_a_report(tmp_path, open_page):
    write_training_report(tmp_path / "page.html", plan={}, history={"steps": [], "validation": []}, examples=[])
    assert get_texts(open_page(tmp_path / "page.html")("h2")) == ["Plan"]
