"""The `Finding` type, and the checks of the install, the GPU, the models and DDS."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from calib_perception.errors import InputError, RuntimeFailure, describe_import_error
from calib_perception.nodes import dds
from calib_perception.runtime.engines import describe_tensorrt, import_tensorrt
from calib_perception.runtime.selection import is_gpu_present, require_runtime
from calib_perception.settings.groups import NetworkSettings
from calib_perception.settings.sensors import Sensor
from calib_perception.stages.detectors import open_detector_stage
from calib_perception.utils.resources import get_share_path

OK, WARN, FAIL = "ok", "warn", "FAIL"


@dataclass(frozen=True)
class Finding:
    """The result of one check. Its fields are the keys of the JSON that `doctor -o` writes."""

    subject: str
    text: str
    verdict: str = OK
    fix: str = ""

    def require(self, condition: bool, fix: str, verdict: str = FAIL) -> "Finding":
        """Return this finding if `condition` is true, else a copy with `verdict` and `fix`."""
        return self if condition else replace(self, verdict=verdict, fix=fix)

    def __str__(self) -> str:
        line = f"{self.verdict:6}{self.subject:12}{self.text}"
        return f"{line}\n{'':18}fix: {self.fix}" if self.fix else line


_RECOMMENDED_SOCKET_BUFFER_BYTES = 32 << 20
_MIN_SHARED_MEMORY_BYTES = 512 << 20  # for the segments of a driver and our nodes


def check_install() -> Iterator[Finding]:
    """Check Python, ROS and the message packages."""
    versions = f"Python {sys.version.split()[0]}, NumPy {metadata.version('numpy')}"
    yield Finding("install", f"{sys.executable}: {versions}")
    if not find_spec("rclpy"):
        fix = describe_import_error(ModuleNotFoundError(name="rclpy"))
        yield Finding("ROS", "none, so only the offline commands work", FAIL, fix)
        return
    builds = [distribution] if (distribution := os.environ.get("ROS_DISTRO")) else []
    if any(metadata.distributions(name="ros-jazzy-rclpy")):
        builds.append("the wheels from PyPI")
    fix = "two builds of rclpy cannot share a process: use an environment without the extra `ros`"
    yield Finding("ROS", " and ".join(builds) or "rclpy").require(len(builds) < 2, fix)
    for package in ("calib_perception", "sensor_msgs", "tf2_msgs", "vision_msgs"):
        try:
            import_module(f"{package}.msg")
        except ImportError as error:
            fix = "run rosdep install and colcon build, and source install/setup.bash"
            yield Finding("ROS", f"cannot import {package}.msg: {error}", FAIL, fix)


def check_gpu() -> Iterator[Finding]:
    """Check the NVIDIA driver and TensorRT."""
    if not is_gpu_present():
        fix = "if there is a GPU, install its driver, or start the container with --runtime nvidia"
        yield Finding("GPU", "the driver reports none, so the CPU is used", WARN, fix)
        return
    yield Finding("GPU", "the driver reports one")
    try:
        require_runtime(NetworkSettings(runtime="tensorrt"))
    except RuntimeFailure as error:
        fix = "install TensorRT 10.3 to 11 or TensorRT-RTX, and a CUDA build of torch"
        yield Finding("TensorRT", str(error), WARN, fix)
    else:
        yield Finding("TensorRT", describe_tensorrt(import_tensorrt()))


def check_model(sensor: Sensor) -> Finding:
    """Load the sensor's detector. That builds its engine, which the node then finds cached."""
    try:
        return Finding(sensor.name, open_detector_stage(sensor.detector).format_description())
    except (InputError, RuntimeFailure) as error:
        return Finding(sensor.name, str(error), FAIL, "correct its model, calibration or runtime")


def check_buffers(
    environment: Mapping[str, str], frame_bytes: int, root: Path = Path("/")
) -> Iterator[Finding]:
    """Check that the DDS profile, socket buffers and shared memory fit a whole frame."""
    yield _check_dds_profile(environment)
    recommended_bytes = max(_RECOMMENDED_SOCKET_BUFFER_BYTES, 2 * frame_bytes)
    for key in ("net.core.rmem_max", "net.core.wmem_max"):
        path = root.joinpath("proc/sys", *key.split("."))
        if not path.exists():  # in a container with a separate network namespace
            yield Finding("DDS", f"{key} is hidden", WARN, "run doctor on the host")
            continue
        buffer_bytes = int(path.read_text())
        text = f"{key} is {buffer_bytes:,} bytes, for frames of {frame_bytes:,}"
        fix = f"for UDP: sudo sysctl -w {key}={recommended_bytes}, and add it to /etc/sysctl.d"
        yield Finding("DDS", text).require(buffer_bytes >= frame_bytes, fix, WARN)
    if "fastrtps" in dds.get_middleware(environment) and (root / "dev/shm").exists():
        free_bytes = shutil.disk_usage(root / "dev/shm").free
        text = f"/dev/shm has {free_bytes / 1e6:,.0f} MB free"
        fix = "enlarge it; for a container, with --ipc host or --shm-size 1g"
        yield Finding("DDS", text).require(free_bytes >= _MIN_SHARED_MEMORY_BYTES, fix, WARN)


def _check_dds_profile(environment: Mapping[str, str]) -> Finding:
    rmw, user_config = dds.get_middleware(environment), dds.describe_user_configuration(environment)
    profile, variable = dds.select_dds_profile(environment), dds.get_fast_dds_variable(environment)
    is_fast_dds = "fastrtps" in rmw
    if is_fast_dds and environment.get(dds.FAST_DDS_3_VARIABLE) and not environment.get(variable):
        text = f"{rmw} ignores {dds.FAST_DDS_3_VARIABLE} up to Jazzy"
        return Finding("DDS", text, WARN, f"set {dds.FAST_DDS_2_VARIABLE} instead")
    if user_config or not (profile or is_fast_dds):
        return Finding("DDS", f"{rmw}, with {user_config or 'its defaults'}")
    if is_fast_dds and profile and dds.get_discovery_range(environment) == "LOCALHOST":
        return Finding("DDS", f"{rmw} on localhost: our nodes receive over UDP, within rmem_max")
    if profile:
        exports = " ".join(f"{key}={value}" for key, value in profile.items())
        fix = f"our nodes have a profile, but the drivers need it most: export {exports}"
    else:
        profile_path = get_share_path("config/fastdds.xml")
        fix = f"for the drivers and our nodes: export {variable}={profile_path}"
    return Finding("DDS", f"{rmw}, whose default buffers drop large frames", WARN, fix)
