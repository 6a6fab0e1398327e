"""The GPU tests need no ROS, network or external data. `make test-gpu` runs them alone."""

from pathlib import Path

import pytest

from calib_perception.camera.detr_model import CACHE_DIRECTORY_NAME, DetrModel
from calib_perception.runtime.engines import find_tensorrt
from calib_perception.runtime.selection import is_gpu_present
from calib_perception.settings.groups import CameraSettings


@pytest.fixture(scope="session", autouse=True)
def require_gpu(request):
    if not is_gpu_present():
        if request.config.getoption("--require-gpu"):
            pytest.exit("the NVIDIA driver reports no GPU", returncode=1)
        pytest.skip("no GPU is present")


@pytest.fixture(params=["tensorrt", "torch"])
def runtime_name(request):
    if request.param == "tensorrt" and not find_tensorrt():
        pytest.skip("neither TensorRT nor TensorRT-RTX is installed")
    return request.param


@pytest.fixture(scope="session")
def engine_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("engines"))


@pytest.fixture(scope="session")
def camera_settings(tmp_path_factory):
    """The default DETR if it is in the model cache, and otherwise one with random weights."""
    cached_directory = Path(CameraSettings().model_cache).expanduser() / CACHE_DIRECTORY_NAME
    if cached_directory.exists():
        return CameraSettings(model=str(DetrModel.load(cached_directory).directory))
    from random_detr import export_random_detr

    print("\nDETR is not in the model cache, so the camera runs with random weights")
    model = export_random_detr(tmp_path_factory.mktemp("random_detr"))
    return CameraSettings(model=str(model.directory), calibration="none")
