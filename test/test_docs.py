"""The manual's links resolve, and each of its Python examples runs."""

import re

import numpy as np
import pytest
from factories import ROOT

from calib_perception.detections import Detections2D
from calib_perception.settings.groups import CameraSettings
from calib_perception.simulation.detector import simulate_detections

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]
EXAMPLE_MARKERS = ("Cloud(", "Picture(", "BodySettings(", "fit_map(", "SimulatedDrive(", "cape(")


def run_example(marker, **variables):
    """Execute the one example that contains `marker`, and return its variables."""
    assert marker in EXAMPLE_MARKERS
    (code,) = [code for code in EXAMPLES if marker in code]
    exec(code, variables)
    return variables


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_example_has_a_test():
    assert [
        code for code in EXAMPLES if not any(marker in code for marker in EXAMPLE_MARKERS)
    ] == []


def test_lidar_example_detects_the_labelled_objects(scans):
    detections = run_example("Cloud(", points=scans[0].points[:, :3])["detections"]
    centres = detections.filter_by_score(0.8).boxes[:, :2]
    distances = np.linalg.norm(centres[:, None] - scans[0].truth.boxes[:, :2], axis=2)
    assert len(centres) > 5
    assert np.median(distances.min(axis=1)) < 0.3


def test_camera_example_detects_the_person(detr, portrait, monkeypatch):
    from calib_perception.pipeline import CameraPipeline

    # The default settings, but for a cache outside the home directory.
    settings = CameraSettings(model_cache=str(detr.directory.parent))
    monkeypatch.setattr(CameraPipeline.__init__, "__defaults__", (settings,))
    detections = run_example("Picture(", image=portrait)["detections"]
    assert isinstance(detections, Detections2D)
    assert detections.classes[0] == "pedestrian"
    assert detections.covariances.shape[1:] == (4, 4)


def test_settings_example_gives_an_uncalibrated_cpu_pipeline():
    pipeline = run_example("BodySettings(")["pipeline"]
    assert pipeline.calibration_map is None
    assert pipeline.detector.description.startswith("cpu")


def test_calibration_example_recovers_the_simulated_score_and_variance(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = [
        (raw.classes, raw.scores, raw.boxes, labels.classes, labels.boxes, labels.drive)
        for raw, labels in simulate_detections(200)
    ]
    detections = run_example("fit_map(", my_frames=frames)["detections"]
    assert detections.scores[0] == pytest.approx(0.79, abs=0.04)
    assert detections.covariances[0, 0, 0] == pytest.approx(0.1**2, rel=0.25)


def test_simulator_example_has_the_requested_beams_and_height():
    points = run_example("SimulatedDrive(")["scan"].points
    elevations = np.degrees(np.arctan2(points[:, 2], np.hypot(points[:, 0], points[:, 1])))
    assert set(np.round(elevations)) <= set(range(-15, 16, 2))
    assert np.quantile(points[:, 2], 0.05) == pytest.approx(-2.1, abs=0.1)


def test_cape_example_estimates_the_true_probabilities():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    inputs = torch.randn(3, 1000, 1)
    true_probabilities = torch.sigmoid(inputs[..., 0])
    training, validation, test = (
        list(zip(split.split(100), labels.split(100), strict=True))
        for split, labels in zip(inputs, torch.bernoulli(true_probabilities), strict=True)
    )
    model = torch.nn.Linear(1, 1)
    variables = run_example(
        "cape(", model=model, training=training, validation=validation, test=test
    )
    errors = np.asarray(variables["probabilities"]) - true_probabilities[2].numpy()
    assert np.abs(errors).mean() < 0.05
