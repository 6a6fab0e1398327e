"""`calib-perception demo`: play a drive through the nodes, and write clips and a report."""

import logging
import shlex
import sys
import tempfile
from argparse import Namespace
from dataclasses import replace
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

from calib_perception.bags.recording import find_topics_by_type
from calib_perception.cli.options import build_selection, load_settings
from calib_perception.datasets.frames import ScanRecording
from calib_perception.demo.run import DemoRunner, run_offline
from calib_perception.errors import RuntimeFailure
from calib_perception.evaluation.run_report import render_run_report
from calib_perception.messages import cdr
from calib_perception.offline.inputs import find_sensors, open_input, save_recording
from calib_perception.recorder.store import list_finished_clips
from calib_perception.review.collection import find_clips
from calib_perception.review.pages import INDEX_FILE, write_pages
from calib_perception.simulation.camera import SimulatedCamera
from calib_perception.simulation.drive import DEMO_DRIVE
from calib_perception.utils.files import require_new_path, write_atomically

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    """Run the demo on the input or a simulated drive, and print its summary."""
    settings, selection = load_settings(arguments), build_selection(arguments)
    output = arguments.output or Path(f"out/demo_{datetime.now():%Y%m%d_%H%M%S}")
    require_new_path(output)
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = arguments.input or _write_simulated_drive(temporary_directory, selection.use_camera)
        recording = open_input(path)
        has_lidar = find_topics_by_type(recording, cdr.POINT_CLOUD)
        camera = bool(selection.use_camera) if has_lidar else selection.use_camera
        sources = find_sensors(recording, settings, replace(selection, use_camera=camera))
        with write_atomically(output) as directory:
            summary = _select_runner()(recording, directory, sources, settings, selection)
            if list_finished_clips(directory / "clips"):
                write_pages(find_clips(directory), directory / "review")
            report = render_run_report(recording, directory, list(sources), summary.format_rows())
            (directory / "report.html").write_text(report, encoding="utf-8")

    clips = list_finished_clips(output / "clips")
    rows = [*summary.format_rows().items(), *(("clip", clip) for clip in clips)]
    print("", *(f"{name:>14}  {value}" for name, value in rows), sep="\n")
    if not clips:
        raise RuntimeFailure("the recorder wrote no clip; see its log above")
    replay = ["-m", "calib_perception", "replay", str(clips[0]), "-o", f"{output}_clip"]
    print(f"\nTo replay a clip: {shlex.join([sys.executable, *replay])}\n")
    print(f"{'report':>14}  {output / 'report.html'}")
    print(f"{'review':>14}  {output / 'review' / INDEX_FILE}")


def _write_simulated_drive(directory: str, has_camera: bool | None) -> Path:
    """Simulate the drive before playback, so that ray casting takes no CPU time from the nodes."""
    path = Path(directory, "the generated drive")
    drive = replace(DEMO_DRIVE, camera=SimulatedCamera() if has_camera else None)
    intrinsics = drive.camera.intrinsics if drive.camera else None
    save_recording(ScanRecording(path.name, drive, len(drive), intrinsics), path)
    return path


def _select_runner() -> DemoRunner:
    """Return the live runner if ROS and the generated messages are installed, else the offline."""
    if missing := [name for name in ("rclpy", "calib_perception.msg") if not find_spec(name)]:
        log.warning("%s has no %s, so the drive runs offline", sys.executable, missing[0])
        return run_offline
    from calib_perception.playback.live_run import run_live

    return run_live
