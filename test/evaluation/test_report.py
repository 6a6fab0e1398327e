"""Metric estimates, and the HTML report of `evaluate`."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pytest
from factories import make_car_box, make_detections, make_labels

from calib_perception.evaluation import estimates
from calib_perception.evaluation.figures import measure
from calib_perception.evaluation.frame_drawing import CaptionedFrame, FrameBackground, draw_frame
from calib_perception.evaluation.report import render_evaluation_report
from calib_perception.evaluation.results import Evaluation
from calib_perception.ground_truth import Difficulty
from calib_perception.metrics.labelled import LabelledFrames

MARKUP = '"><script>$x^$&{{ 1 }}</script>'
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
LAYOUT_PROBE = """<script>document.title = [
  document.documentElement.scrollWidth <= innerWidth,
  [...document.querySelectorAll("details[open] [id=series] > path, .frame .band")]
    .filter(shape => shape.getBoundingClientRect().width > 3).length,
]</script>"""


def test_report_escapes_user_text():
    predicted = make_detections(
        [make_car_box()], classes=np.array([MARKUP]), model_id=MARKUP, map_id="m"
    )
    svg = draw_frame(predicted, make_labels([make_car_box()]), FrameBackground(np.ones((5, 3))))
    assert ElementTree.fromstring(svg).findtext("{*}text") == f"{MARKUP} 0.99"
    evaluation = Evaluation.from_labels(
        LabelledFrames.of([(predicted, make_labels([make_car_box()], [MARKUP]))] * 12)
    )
    html = render_evaluation_report(evaluation, [CaptionedFrame(svg, MARKUP)], evaluation)
    assert "<script" not in html
    assert unescape(re.search("<summary>(.*?)</summary>", html)[1]) == MARKUP


def test_report_is_deterministic_and_chart_labels_are_text():
    evaluation = Evaluation.from_labels(
        LabelledFrames.of([(make_detections([make_car_box()]), make_labels([make_car_box()]))] * 12)
    )
    html = render_evaluation_report(evaluation, [])
    assert html == render_evaluation_report(evaluation, [])
    assert ">recall</text>" in html


def test_importing_the_report_loads_neither_matplotlib_nor_jinja2():
    script = "import sys, calib_perception.evaluation.report; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"matplotlib", "jinja2"} & set(modules)


def test_ap_metric_key_title_and_format():
    key = estimates.create_ap_key("3d", 0.7, Difficulty.HARD)
    assert (key, estimates.get_metric_title(key)) == ("3d_ap_0.7_hard", "3D AP at IoU 0.7, hard")
    estimate = estimates.MetricEstimate(0.5, 9, (0.3, 0.7))
    assert estimate.format_summary(key) == "0.5 (0.3 to 0.7), n=9"
    assert estimate.format_summary("ellipse_90_coverage") == "50.0% (30.0% to 70.0%), n=9"


def test_load_restores_the_titles_of_stored_ap_metrics(tmp_path):
    path = tmp_path / "metrics.json"
    Evaluation.from_labels(
        LabelledFrames.of([(make_detections([make_car_box()]), make_labels([make_car_box()]))] * 12)
    ).save(path)
    path.write_text(path.read_text().replace("bev_ap_0.5", "distance_ap_1.25_easy"))
    assert "AP within 1.25, easy" in render_evaluation_report(Evaluation.load(path), [])


def test_drive_without_detections_lowers_ap_and_widens_its_interval():
    detected = [
        (make_detections([make_car_box()]), make_labels([make_car_box()], drive=f"{drive}"))
        for drive in range(6)
    ]
    missed = [
        (make_detections([]), make_labels([make_car_box()], drive=f"missed {drive}"))
        for drive in range(2)
    ]
    estimate = measure(LabelledFrames.of(detected + missed))["car"].figures["bev_ap_0.7"]
    assert (estimate.value, estimate.count) == (75, 8)
    assert estimate.interval[0] < 60 < 90 < estimate.interval[1]


def test_range_bins_true_positives_by_label_and_false_positives_by_detection():
    predicted = make_detections(
        [make_car_box(50), make_car_box(20.3), make_car_box(30, 9)], [0.9, 0.8, 0.7]
    )
    ranges = measure(
        LabelledFrames.of([(predicted, make_labels([make_car_box(19.9), make_car_box(35)]))])
    )["car"].ranges
    assert {name: metrics["bev_ap_0.5"].value for name, metrics in ranges.items()} == {
        "0 to 20 m": 100,
        "20 to 40 m": 0,
    }


def test_ap_is_zero_without_detections():
    for model_classes in (("car",), ()):
        empty = replace(make_detections([]), model_classes=model_classes)
        evaluation = Evaluation.from_labels(
            LabelledFrames.of([(empty, make_labels([make_car_box()]))] * 30)
        )
        assert evaluation.published["car"].figures["bev_ap_0.5"].value == 0
        assert ">0.0<small>" in render_evaluation_report(evaluation, [])


@pytest.fixture
def report_path(command, drive_bag, tmp_path):
    command("evaluate", drive_bag, "--every", 2, "-o", tmp_path / "out")
    return tmp_path / "out/report.html"


def test_report_is_self_contained_and_embeds_scans(report_path):
    text = report_path.read_text(encoding="utf-8")
    assert not re.search(r"src=|href=(?!.data:|.#)|url\((?!#)|@import|<script", text)
    assert text.count("data:image/png") == 4


@pytest.mark.skipif(not BROWSER, reason="no browser is installed")
@pytest.mark.parametrize("width", [500, 1400])
def test_browser_renders_curves_and_bands_without_overflow(report_path, tmp_path, width):
    report_path.write_text(report_path.read_text(encoding="utf-8") + LAYOUT_PROBE, encoding="utf-8")
    options = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", f"--window-size={width},900"]
    result = subprocess.run(
        [BROWSER, *options, *offline, report_path.as_uri()], capture_output=True, timeout=60
    )
    fits_window, shape_count = re.search(r"<title>(\w+),(\d+)", result.stdout.decode()).groups()
    assert (fits_window, int(shape_count) > 40) == ("true", True)
