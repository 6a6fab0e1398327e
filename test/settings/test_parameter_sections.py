"""Namespaces and misspelt names in a parameter file."""

import pytest

from calib_perception.errors import InputError
from calib_perception.settings.groups import Settings
from calib_perception.settings.parameter_files import apply_parameter_file

TWO_VEHICLES = """
/**/lidar_detector: {ros__parameters: {threads: 1}}
/front/lidar_detector: {ros__parameters: {score_threshold: 0.6}}
/rear/**: {ros__parameters: {base_frame: trailer}}
"""


@pytest.fixture
def load_lidar_settings(tmp_path):
    def load_text(text, namespace=None):
        (tmp_path / "p.yaml").write_text(text)
        return apply_parameter_file(Settings(), tmp_path / "p.yaml", namespace).lidar_detector

    return load_text


@pytest.mark.parametrize(
    ("namespace", "expected"),
    [
        ("front", (1, 0.6, "base_link")),
        ("/rear/", (1, 0.3, "trailer")),
        ("/rear/left", (1, 0.3, "trailer")),
        ("", (1, 0.3, "base_link")),
    ],
)
def test_namespace_selects_sections_as_ros_does(load_lidar_settings, namespace, expected):
    settings = load_lidar_settings(TWO_VEHICLES, namespace)
    assert (settings.threads, settings.score_threshold, settings.base_frame) == expected


def test_conflicting_namespaces_require_namespace_option(
    load_lidar_settings, command, drive_bag, tmp_path
):
    with pytest.raises(
        InputError, match=r"namespaces /front and /rear\. Choose one with --namespace"
    ):
        load_lidar_settings(TWO_VEHICLES)
    options = "--params-file", tmp_path / "p.yaml", "--end", 0, "-o", tmp_path / "out"
    assert "frames 1," in command("replay", drive_bag, *options, "--namespace", "rear")


@pytest.mark.parametrize(
    "other_section",
    ["/rear/lidar_detector", "/logging/camera_detector", "/car/**", "/*/*/lidar_detector"],
)
def test_compatible_namespaces_require_no_option(load_lidar_settings, other_section):
    sections = (
        f"{name}: {{ros__parameters: {{threads: 1}}}}"
        for name in ("/car/a/lidar_detector", other_section)
    )
    assert load_lidar_settings("\n".join(sections)).threads == 1


@pytest.mark.parametrize(
    ("section", "name", "intended"),
    [
        ("lidar_detecter", "score_threshold", "lidar_detector"),
        ("/**/Lidar_Detector", "score_threshold", "lidar_detector"),
        ("/car/reocrder", "quota", "recorder"),
        ("/**", "score_treshold", "score_threshold"),
        ("/**", "budjet", "budget"),
        ("/**", "entropy.thresholdd", "entropy.threshold"),
    ],
)
def test_misspelt_name_is_rejected(load_lidar_settings, section, name, intended):
    with pytest.raises(InputError, match=rf"no effect; did you mean {intended}\?"):
        load_lidar_settings(f"{section}: {{ros__parameters: {{{name}: 1}}}}")


@pytest.mark.parametrize(
    ("section", "name", "warning_count"),
    [
        ("radar_detector", "score_threshold", 1),
        ("lidar_detector2", "score_threshold", 1),
        ("lidar2_detector", "score_threshold", 1),
        ("detector", "score_threshold", 1),
        ("/**", "score_thresh", 1),
        ("/**", "mode", 1),
        ("/**", "use_sim_time", 0),
        ("velodyne_driver", "rpm", 0),
    ],
)
def test_name_of_another_package_is_at_most_a_warning(
    load_lidar_settings, caplog, section, name, warning_count
):
    text = f"{section}: {{ros__parameters: {{{name}: 1}}}}\n"
    text += "recorder: {ros__parameters: {quota: 1}}"
    assert load_lidar_settings(text) == Settings().lidar_detector
    assert len(caplog.messages) == warning_count
