import os
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from factories import DETECTOR_TOPIC, write_detector_bag
from PIL import Image

from calib_perception.camera.detr_model import load_detr_model
from calib_perception.cli.main import main
from calib_perception.datasets.frames import ScanRecording
from calib_perception.errors import RuntimeFailure
from calib_perception.lidar.model import LidarModel
from calib_perception.offline.inputs import save_recording
from calib_perception.pipeline import CameraPipeline, LidarPipeline
from calib_perception.playback.private_graph import isolate_ros_graph
from calib_perception.settings.groups import CameraSettings
from calib_perception.simulation.detector import simulate_detections
from calib_perception.simulation.drive import SimulatedDrive
from calib_perception.simulation.lidar import Lidar
from calib_perception.utils.resources import SHIPPED_LIDAR_MODEL

HAS_ROS = find_spec("rclpy") is not None
ROS_MODULES = [
    *(
        f"messages/test_{name}.py"
        for name in ("autoware", "box_arrays", "encoding", "object_table")
    ),
    *(f"nodes/test_{name}.py" for name in ("calibrator", "deployment", "launch", "live")),
    *(f"nodes/test_{name}.py" for name in ("monitor", "multi_sensor", "runner")),
    *(f"benchmarks/test_{name}.py" for name in ("live", "recorder", "soak")),
]
"""The test modules that import ROS packages."""
collect_ignore = [] if HAS_ROS else ROS_MODULES


def pytest_report_header():
    return [] if HAS_ROS else f"rclpy is not installed, so {len(ROS_MODULES)} modules are skipped"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no GPU")


@pytest.fixture
def rng():
    return np.random.default_rng(42)


@pytest.fixture(scope="session")
def model():
    return LidarModel.load(SHIPPED_LIDAR_MODEL)


@pytest.fixture(scope="session")
def pipeline():
    return LidarPipeline()


@pytest.fixture(scope="session")
def scans():
    """Twelve frames, with a blocked sector in the seventh and eighth."""
    return list(SimulatedDrive(12, seed=3, lidar=Lidar(columns=1200), blocked_frames=range(6, 8)))


@pytest.fixture(scope="session")
def drive_bag(scans, tmp_path_factory):
    path = tmp_path_factory.mktemp("drive") / "drive"
    save_recording(ScanRecording("drive", scans, label_count=len(scans)), path)
    return path


@pytest.fixture(scope="session")
def detector_bag(tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "bag"
    return write_detector_bag(path, simulate_detections(600))


@pytest.fixture(scope="session")
def detector_map(detector_bag):
    path = detector_bag.with_name("map.json")
    assert (
        main(["calibrate", str(detector_bag), "--detections", DETECTOR_TOPIC, "-o", str(path)]) == 0
    )
    return path


@pytest.fixture(scope="session")
def detr(tmp_path_factory):
    """Exported by the current source, whatever an earlier run has cached, once for all workers."""
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent
    try:
        return load_detr_model(CameraSettings(model_cache=str(run_directory / "models")))
    except RuntimeFailure as error:
        if "cannot download" not in str(error) and "needs torch" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def camera_pipeline(detr):
    return CameraPipeline(CameraSettings(model=str(detr.directory)))


@pytest.fixture(scope="session")
def portrait():
    """A photograph of one person, 512 x 600, that comes with matplotlib."""
    from matplotlib import get_data_path  # here, so that the GPU tests do not need it

    return Image.open(Path(get_data_path(), "sample_data/grace_hopper.jpg")).convert("RGB")


@pytest.fixture
def command(capsys):
    """Return a function that runs calib-perception, asserts its status, and returns its output."""

    def run_command(*arguments, status=0):
        exit_status = main([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert exit_status == status, output
        return output

    return run_command


@pytest.fixture
def ros_environment():
    """A ROS domain of the test's own, on loopback."""
    if not HAS_ROS:
        pytest.skip("rclpy is not installed")
    with patch.dict(os.environ):
        isolate_ros_graph()
        yield
