"""The `sensors` parameter and its planned nodes."""

import pytest
import yaml

from calib_perception.errors import InputError
from calib_perception.settings.groups import Settings
from calib_perception.settings.parameter_files import apply_parameter_file
from calib_perception.settings.sensors import plan_nodes, resolve_sensors

FRONT_CAMERA = {"type": "camera", "topic": "/cam0/raw"}


@pytest.fixture
def load_settings(tmp_path):
    def load_sensors(**sensors):
        sections = {
            "/**": {"ros__parameters": {"sensors": sensors}},
            "camera_detector": {"ros__parameters": {"score_threshold": 0.6, "threads": 1}},
        }
        (tmp_path / "p.yaml").write_text(yaml.safe_dump(sections, sort_keys=False))
        return apply_parameter_file(Settings(), tmp_path / "p.yaml")

    return load_sensors


def test_named_sensor_overrides_type_settings_and_remaps_topics(load_settings):
    settings = load_settings(
        roof={"type": "lidar", "topic": "/os"}, front=FRONT_CAMERA | {"score_threshold": 1}
    )
    roof, front, monitor, recorder = plan_nodes(
        settings, resolve_sensors(settings, {"lidar": "/x"})
    )
    assert (roof.name, roof.remappings["lidar/points"]) == ("roof_detector", "/os")
    assert (front.parameters["score_threshold"], front.parameters["threads"]) == (1, 1)
    assert front.remappings["camera/annotated"] == "front/annotated"
    assert monitor.parameters == {"sensors": ["roof", "front"]}
    assert {"/os", "roof/objects", "/cam0/raw", "front/objects", "/tf"} < {
        *recorder.parameters["topics"]
    }


@pytest.mark.parametrize(
    ("sensors", "expected_message"),
    [
        ({"front": {"type": "radar", "topic": "/a"}}, "the type lidar or camera"),
        ({"front": {"type": "camera"}}, "needs a topic"),
        ({"front left": FRONT_CAMERA}, "cannot be named 'front left'"),
        ({"lidar": FRONT_CAMERA}, "a camera cannot be named 'lidar'"),
        ({"front": FRONT_CAMERA | {"modle": "x"}}, "did you mean model"),
        ({"front": FRONT_CAMERA | {"base_frame": "x"}}, "no setting base_frame"),
    ],
)
def test_invalid_sensor_error_names_file(load_settings, sensors, expected_message):
    with pytest.raises(InputError, match=f"p.yaml: .*{expected_message}"):
        load_settings(**sensors)
