"""The command `bench`. Benchmarks that need torch or ROS are imported only when selected."""

import logging
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from calib_perception.bags.recording import Recording
from calib_perception.benchmarks import calibration, commands, mounting
from calib_perception.camera.detr_model import render_dead_leaves
from calib_perception.cli.main import build_parser
from calib_perception.cli.options import load_settings
from calib_perception.cli.tables import print_metric_rows, print_number_rows, print_table
from calib_perception.datasets.frames import ScanRecording
from calib_perception.detections import Header
from calib_perception.errors import InputError
from calib_perception.evaluation.estimates import create_ap_key
from calib_perception.evaluation.frames import FrameReader
from calib_perception.lidar.detector import load_lidar_model
from calib_perception.messages.sensor_data import decode_image, encode_image
from calib_perception.offline.inputs import Selection, find_sensors, open_input, save_recording
from calib_perception.offline.labels import (
    exclude_drafts,
    read_labelled_clouds,
    read_required_labels,
)
from calib_perception.pipeline import LidarPipeline
from calib_perception.settings.groups import NO_CALIBRATION, Settings
from calib_perception.simulation.drive import SimulatedDrive
from calib_perception.simulation.lidar import Lidar
from calib_perception.utils.files import read_yaml, require_new_path, write_atomically, write_json
from calib_perception.utils.resources import SHIPPED_RECIPE, get_share_path

log = logging.getLogger(__name__)

_LOSS_WEIGHTS = {"fine-tuned": 0, "fine-tuned with the calibration loss": 10}
_MAX_SCANS, _DRIVE_COUNT, _FRAMES_PER_DRIVE, _MAX_MINUTES = 100, 6, 8, 7 * 24 * 60


def run(arguments: Namespace) -> None:
    """Run the named benchmark, print its tables, and write them to `--output` as JSON."""
    if arguments.output:
        require_new_path(arguments.output)
    benchmarks = {
        "speed": _run_speed,
        "camera": _run_camera,
        "maps": _run_maps,
        "recorder": _run_recorder,
        "soak": _run_soak,
        "mounting": _run_mounting,
        "calibration": _run_calibration,
        "probability": _run_probability,
        "score_head": _run_score_head,
    }
    result = benchmarks[arguments.name](arguments, load_settings(arguments))
    if arguments.output:
        write_json(arguments.output, result)


def _run_speed(arguments: Namespace, settings: Settings) -> dict[str, Any]:
    inputs = _open_inputs(arguments)
    messages = (m for r in inputs for m in r.read_messages({Selection().find_lidar_topic(r).name}))
    scans = [message.data for message in islice(messages, _MAX_SCANS)]
    options = [word for assignment in arguments.assignments for word in ("-p", assignment)]
    if arguments.params_file:
        options += ["--params-file", str(arguments.params_file.absolute())]
    print_number_rows("commands", replays := commands.measure_replay_commands(scans, options))
    print_number_rows("live, in milliseconds", live := _measure_live(arguments, settings, scans))

    from calib_perception.benchmarks.speed import measure_lidar_speed  # after the commands

    result = measure_lidar_speed(scans, settings.lidar_detector)
    print(f"{result['runtime']}; {result['points']:,} points per scan")
    for title in ("milliseconds", "stages", "another detector's boxes"):
        print_number_rows(title, result[title])
    camera = {"camera": _run_camera(arguments, settings)} if arguments.camera else {}
    return result | {"commands": replays, "live": live} | camera


def _measure_live(arguments: Namespace, settings: Settings, scans: list[bytes]) -> dict[str, Any]:
    if not find_spec("rclpy"):
        log.warning("rclpy is not installed, so the nodes' latency is not measured")
        return {}
    from calib_perception.benchmarks.live import measure_node_latency, measure_stage_latency

    rows = {"the lidar's node": measure_node_latency(scans, settings)}
    rows["the library, at the same pace"] = measure_stage_latency(scans, settings.lidar_detector)
    if arguments.camera:
        image = encode_image(Header(0, "camera"), _load_image(arguments))
        row = measure_node_latency(scans, settings, image)
        rows["the node, on one thread beside the camera's"] = row
    return rows


def _run_camera(arguments: Namespace, settings: Settings) -> dict[str, Any]:
    from calib_perception.benchmarks.camera import measure_camera_speed

    result = measure_camera_speed(_load_image(arguments), settings.camera_detector)
    print(result["runtime"])
    print_number_rows("milliseconds", result["milliseconds"])
    return result


def _run_maps(arguments: Namespace, settings: Settings) -> dict[str, Any]:
    command_rows = commands.measure_calibration_commands()
    from calib_perception.benchmarks.speed import measure_map_speed  # after the commands

    print_number_rows("100 boxes, in milliseconds", map_rows := measure_map_speed())
    print_number_rows("10,000 frames", command_rows)
    return {"milliseconds for 100 boxes": map_rows, "10,000 frames": command_rows}


def _run_recorder(arguments: Namespace, settings: Settings) -> dict[str, Any]:
    from calib_perception.benchmarks.recorder import measure_crash_recovery, measure_under_load

    rows = {"under load": measure_under_load(settings), "killed": measure_crash_recovery(settings)}
    for title, row in rows.items():
        print_number_rows(title, {name: {"": value} for name, value in row.items()})
    return rows


def _run_soak(arguments: Namespace, settings: Settings) -> dict[str, Any]:
    from calib_perception.benchmarks.soak import run_soak_test

    if not 0.5 <= (minutes := arguments.minutes) <= _MAX_MINUTES:
        raise InputError(f"--minutes={minutes} must be in [0.5, {_MAX_MINUTES}]")
    if len(arguments.input) > 1:
        raise InputError(f"expected at most one --input, got {len(arguments.input)}")
    tables = run_soak_test(_open_inputs(arguments)[0], settings, 60 * minutes)
    for title, rows in tables.items():
        print_number_rows(title, rows)
    return tables


def _run_mounting(arguments: Namespace, settings: Settings) -> dict[str, Any]:
    lidar, inputs = settings.lidar_detector, _open_inputs(arguments)
    frames = [
        frame
        for recording, labels in exclude_drafts([(r, read_required_labels(r)) for r in inputs])
        for frame in read_labelled_clouds(recording, labels, Selection(), lidar.base_frame)
    ]
    pipeline = LidarPipeline(replace(lidar, calibration=NO_CALIBRATION))
    rows = mounting.evaluate_perturbations(pipeline, frames)
    table = [["cars, BEV", "AP at IoU 0.7", f"AP at IoU 0.5 within {mounting.NEAR_RANGE_M:g} m"]]
    ap_key = create_ap_key("bev", 0.7)  # both columns have an AP's number format
    for name, row in rows.items():
        table.append([name, *(estimate.format_summary(ap_key) for estimate in row.values())])
    print_table(table)
    return {name: {key: asdict(row[key]) for key in row} for name, row in rows.items()}


def _run_calibration(arguments: Namespace, settings: Settings) -> dict[str, Any]:
    def read_frames(paths: Sequence[Path], tuned_model: Path | None = None) -> calibration.Frames:
        lidar = replace(settings.lidar_detector, model=str(tuned_model or base_model))
        selection = Selection(detections_topic=arguments.detections)
        reader = FrameReader(selection, replace(settings, lidar_detector=lidar))
        collection = reader.read_recordings([open_input(path) for path in paths])
        if tuned_model and not collection.detector:
            raise InputError("--train needs inputs with clouds, and with no recorded detections")
        return collection.frames

    inputs, other_sensor, training = arguments.input, arguments.other_sensor, arguments.train
    base_model = settings.lidar_detector.model
    with TemporaryDirectory() as directory:
        if not inputs:
            sparse_lidar = Lidar(elevations=tuple(np.linspace(-15, 15, 16)), columns=900)
            inputs = list(_generate_drives(Path(directory), 0, Lidar()))
            training = list(_generate_drives(Path(directory), 10, Lidar()))
            other_sensor = list(_generate_drives(Path(directory), 20, sparse_lidar))
        frames, fine_tuned = read_frames(inputs), {}
        for name, weight in _LOSS_WEIGHTS.items() if training else ():
            model = Path(directory, f"weight {weight}")
            options = ["--steps", arguments.steps, "--calibration-loss", weight, "-o", model]
            options += ["--from", base_model] if base_model else []
            _train_model([*training, *options, "--held-out", *inputs])
            fine_tuned[name] = read_frames(inputs, model)
        tables = {"methods": calibration.compare_methods(frames, fine_tuned)}
        tables["amount of data"] = calibration.compare_sample_sizes(frames)
        if other_sensor:
            target_frames = read_frames(other_sensor)
            tables["change of sensor"] = calibration.compare_sensor_transfer(frames, target_frames)
    class_name = calibration.find_most_frequent_class(frames)
    print(f"ECE of the score and of each target, for the class {class_name}\n")
    for title, rows in tables.items():
        print_number_rows(title, rows)
    return tables


def _run_probability(arguments: Namespace, settings: Settings) -> dict[str, Any]:
    from calib_perception.benchmarks.probability.digits import METRIC_TITLES, DigitsResults
    from calib_perception.benchmarks.probability.lane import LaneSamples, tabulate_brier_scores

    seed_count, inputs, output_path = arguments.seeds, arguments.input, arguments.output
    if seed_count < 1:
        raise InputError(f"--seeds={seed_count} must be at least 1")
    if len(inputs) > 1:
        raise InputError(f"expected one --input in KITTI's tracking layout, got {len(inputs)}")
    plot_path = output_path and output_path.with_name(f"{output_path.stem}_plot.html")
    if plot_path:
        require_new_path(plot_path)
    lane_table = None
    if inputs:
        samples = LaneSamples.from_kitti_tracking(inputs[0])
        print(f"{samples.enters_lane.sum()} of {len(samples.enters_lane)} objects enter the lane")
        print("Brier score, times 100, by sequence")
        print_table(lane_table := tabulate_brier_scores(samples))
    results = DigitsResults.from_seed_count(seed_count)
    for key in ("mse_p", "brier"):
        print(f"{METRIC_TITLES[key]}, times 100: mean and standard deviation of {seed_count} seeds")
        print_table(results.tabulate_metric(key))
    if plot_path:
        with write_atomically(plot_path) as temporary_path:
            temporary_path.write_text(results.render_report(lane_table), encoding="utf-8")
        print(f"plot: {plot_path}")
    return results.compute_means()


def _run_score_head(arguments: Namespace, settings: Settings) -> dict[str, Any]:
    from calib_perception.benchmarks.probability.score_head import evaluate_score_heads
    from calib_perception.training.data import load_training_data
    from calib_perception.training.recipe import Recipe

    if (count := len(arguments.input)) != 1:
        raise InputError(f"expected one --input with the data of {SHIPPED_RECIPE}, got {count}")
    lidar = settings.lidar_detector
    recipe = Recipe.from_document(read_yaml(get_share_path(SHIPPED_RECIPE)))
    model = load_lidar_model(lidar)
    recipe = replace(recipe, classes=model.classes, cape="bin")
    data = load_training_data(recipe, arguments.input, Selection(), lidar)
    class_name, rows = evaluate_score_heads(model, data)
    print(f"The class {class_name}, on the held-out drives")
    print_metric_rows(rows, detailed_key="brier_gain")
    return {method: {key: asdict(row[key]) for key in row} for method, row in rows.items()}


def _open_inputs(arguments: Namespace) -> list[Recording]:
    generated: Recording = ScanRecording("a generated drive", SimulatedDrive(30), label_count=30)
    return [open_input(path) for path in arguments.input] or [generated]


def _load_image(arguments: Namespace) -> Image.Image:
    """Return the first image of the first input, or a generated one."""
    if not arguments.input:
        return render_dead_leaves(1242, 375, seed=0)
    recording = open_input(arguments.input[0])
    *_, topic = find_sensors(recording, Settings(), Selection(use_camera=True)).values()
    return decode_image(next(recording.read_messages({topic.name})).data, topic.type).image


def _generate_drives(directory: Path, first_seed: int, lidar: Lidar) -> Iterator[Path]:
    for seed in range(first_seed, first_seed + _DRIVE_COUNT):
        drive, path = SimulatedDrive(_FRAMES_PER_DRIVE, seed, lidar=lidar), directory / str(seed)
        save_recording(
            ScanRecording("a generated drive", drive, label_count=_FRAMES_PER_DRIVE), path
        )
        yield path


def _train_model(arguments: list[object]) -> None:
    from calib_perception.cli import train

    with redirect_stdout(sys.stderr):
        train.run(build_parser().parse_args(["train", *map(str, arguments)]))
