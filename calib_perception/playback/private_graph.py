"""Running nodes as subprocesses, in a ROS graph that is isolated from all others."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from calib_perception.errors import RuntimeFailure
from calib_perception.nodes import dds, executables
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.groups import Settings
from calib_perception.settings.parameter_files import dump_parameter_file
from calib_perception.settings.sensors import PlannedNode
from calib_perception.utils.resources import get_share_path

_SHUTDOWN_TIMEOUT_S = 30


def isolate_ros_graph() -> None:
    """Restrict this process and its children to loopback and an unused ROS domain.

    A demo on a vehicle must never publish its point clouds to that vehicle's software.
    """
    for name in (*dds.REMOTE_DISCOVERY_VARIABLES, "ROS_LOCALHOST_ONLY", "ROS_SUPER_CLIENT"):
        os.environ.pop(name, None)
    profile = str(get_share_path("config/fastdds_loopback.xml"))
    os.environ.update(
        dict.fromkeys((dds.FAST_DDS_2_VARIABLE, dds.FAST_DDS_3_VARIABLE), profile),
        SKIP_DEFAULT_XML_FILE="1",  # a profile in the working directory would replace ours
        RMW_IMPLEMENTATION="rmw_fastrtps_cpp",
        ROS_AUTOMATIC_DISCOVERY_RANGE="SYSTEM_DEFAULT",
        ROS_DOMAIN_ID=str(_find_unused_domain()),
    )
    os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)


@contextmanager
def spawn_nodes(
    settings: Settings, nodes: Sequence[PlannedNode], ros_arguments: Sequence[str] = ()
) -> Iterator[dict[str, "subprocess.Popen[bytes]"]]:
    """Yield a process for each node, by name. The caller may replace one, to restart its node."""
    with ExitStack() as stack:
        directory, processes = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for node in nodes:
            node_settings = replace_settings(getattr(settings, node.executable), node.parameters)
            params_file = directory / node.name
            params_file.write_text(dump_parameter_file(node_settings), encoding="utf-8")
            command = [sys.executable, "-m", executables.__name__, node.executable]
            command += ["--ros-args", *ros_arguments]
            for source, target in {"__node": node.name, **node.remappings}.items():
                command += ["-r", f"{source}:={target}"]
            processes[node.name] = subprocess.Popen([*command, "--params-file", params_file])
            stack.callback(lambda name: _stop_process(processes[name]), node.name)
        yield processes


def _stop_process(process: "subprocess.Popen[bytes]") -> None:
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SHUTDOWN_TIMEOUT_S)
    process.kill()
    process.wait()


def _find_unused_domain() -> int:
    for domain_id in random.sample(range(1, 101), 100):
        if str(domain_id) != os.environ.get("ROS_DOMAIN_ID"):
            with suppress(OSError):
                # DDS gives each domain 250 ports from 7400 up. Participants bind the first few.
                for port in range(7400 + 250 * domain_id, 7440 + 250 * domain_id):
                    with socket.socket(type=socket.SOCK_DGRAM) as probe:
                        probe.bind(("127.0.0.1", port))
                return domain_id
    raise RuntimeFailure("every ROS_DOMAIN_ID from 1 to 100 is in use on this machine")
