"""The entry point and its parser. A command is imported only to run, so --help is instant."""

import gc
import logging
import math
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from calib_perception.errors import InputError, RuntimeFailure, describe_import_error

_INPUT = "a rosbag2 bag (MCAP or sqlite3), or a data set that convert reads"
_COMMANDS_WITH_OPTIONAL_OUTPUT = "demo", "tune", "review", "doctor", "bench"


def build_parser() -> ArgumentParser:
    """Return the parser for `calib-perception`, which stores the subcommand in `command`."""
    root = ArgumentParser("calib-perception", description="Perception with calibrated uncertainty.")
    root.set_defaults(calibration=None, detections="", image="", camera=None)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_arguments, metavar, summary in (
        ("demo", _add_demo, "OUT", "play a drive through the live nodes"),
        ("replay", _add_offline, "OUT", "run the pipeline deterministically on every frame"),
        ("evaluate", _add_evaluate, "OUT", "measure accuracy and calibration on labelled bags"),
        ("calibrate", _add_calibrate, "FILE", "fit a calibration map on labelled bags"),
        ("tune", _add_tune, "FILE", "write parameters that meet a clip budget, without labels"),
        ("review", _add_review, "DIR", "view clips, and keep or discard them"),
        ("convert", _add_convert, "BAG", "convert a KITTI or COCO data set to a labelled bag"),
        ("train", _add_train, "MODEL", "train or fine-tune a lidar model on labelled bags"),
        ("export", _add_export, "MODEL", "create a model directory from DETR, weights or ONNX"),
        ("doctor", _add_doctor, "FILE", "check this machine and its sensors"),
        ("bench", _add_bench, "FILE", "run a benchmark against its baseline"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        add, required = command.add_argument, name not in _COMMANDS_WITH_OPTIONAL_OUTPUT
        add("-o", "--output", type=Path, metavar=metavar, required=required, help="must not exist")
        add_arguments(command)
    return root


def _add_demo(command: ArgumentParser) -> None:
    command.add_argument("input", nargs="?", type=Path, help=f"{_INPUT} (default: simulated)")
    _add_sensor_options(command, "also run the camera detector")
    _add_window_options(command)


def _add_offline(
    command: ArgumentParser, camera_help: str = "also use the camera (default: if there is one)"
) -> None:
    add = command.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help=_INPUT)
    add("--detections", default="", metavar="TOPIC", help="use an external detector's output")
    _add_sensor_options(command, camera_help)
    _add_window_options(command)
    add = command.add_mutually_exclusive_group().add_argument
    add("--jobs", type=int, default=1, metavar="N", help="number of local worker processes")
    add("--cluster", default="", metavar="ADDRESS", help="run the jobs on this Dask scheduler")


def _add_evaluate(command: ArgumentParser) -> None:
    _add_labelled_options(command, "the calibration map's rule, or 0.5")
    help_text = "an earlier evaluate's output, or another INPUT, to compare with this run"
    command.add_argument("--compare", type=Path, metavar="OTHER", help=help_text)


def _add_calibrate(command: ArgumentParser) -> None:
    _add_labelled_options(command, "0.5")
    add, help_text = command.add_argument, "the method (default: chosen by cross-validation)"
    score_methods = ["auto", "temperature", "platt", "isotonic", "conditional"]
    add("--scores", choices=score_methods, default="auto", help=help_text)
    add("--boxes", choices=["auto", "temperature", "conditional"], default="auto", help=help_text)
    help_text = "correct a systematic box bias if that helps (default: not for external detectors)"
    add("--move-boxes", action=BooleanOptionalAction, help=help_text)
    add("--no-labels", action="store_true", help="fit the covariance on the tracks of whole drives")


def _add_tune(command: ArgumentParser) -> None:
    _add_offline(command)
    help_text = "fraction of drive time in clips, as 2%% or 0.02 (default: the budget parameter)"
    command.add_argument("--budget", type=_parse_fraction, metavar="FRACTION", help=help_text)
    command.set_defaults(output=Path("tuned.yaml"))


def _add_review(command: ArgumentParser) -> None:
    add = command.add_argument
    help_text = "a clip, a directory of clips, or the OUT of replay; with --sample, bags"
    add("inputs", nargs="+", type=Path, metavar="CLIPS", help=help_text)
    add("--export", type=Path, metavar="DIR", help="write the kept frames in KITTI's layout")
    add("--marks", type=Path, metavar="FILE", help="import the marks saved by a page from -o")
    add("--port", type=int, default=0, help="on 127.0.0.1 (default: any free port)")
    add("--sample", type=int, metavar="N", help="write N random frames with draft labels")
    add("--seed", type=_parse_seed, default=0, help="random seed of --sample (default: 0)")
    add("--detections", default="", metavar="TOPIC", help="draft labels from an external detector")
    _add_sensor_options(command, "sample the camera instead of the lidar")
    command.epilog = "Without -o, --export and --marks, the page is served until Ctrl-C."
    command.set_defaults(start=0.0, end=math.inf, every=1)


def _add_convert(command: ArgumentParser) -> None:
    add = command.add_argument
    help_text = "KITTI's object, tracking or raw layout, or a COCO JSON file or its directory"
    add("dataset", type=Path, metavar="DIR", help=help_text)
    help_text = "a detector's results: a directory of KITTI tracking files, or a COCO JSON file"
    add("--results", type=Path, action="append", default=[], metavar="PATH", help=help_text)


def _add_train(command: ArgumentParser) -> None:
    add = command.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help=f"{_INPUT}; or a recipe's data root")
    add("--config", type=Path, metavar="FILE", help="a recipe, which the options below override")
    add_exclusive = command.add_mutually_exclusive_group().add_argument
    add_exclusive("--from", dest="initial", type=Path, metavar="MODEL", help="default: shipped")
    add_exclusive("--scratch", action="store_true", help="start from random weights")
    add("--preset", choices=["close_up", "pixor"], help="the architecture (default: close_up)")
    add("--classes", type=lambda text: text.split(","), metavar="A,B", help="default: the model's")
    add("--steps", type=int, metavar="N", help="default: 1000, or 10000 from scratch")
    add("--batch-size", type=int, metavar="N", help="crops per step (default: 32)")
    add("--calibration-loss", type=float, metavar="WEIGHT", help="default: 0")
    add("--cape", choices=["bin", "kernel"], help="then train the score head with CaPE")
    add("--held-out", nargs="+", metavar="INPUT", help="for calibration (default: 20%% of INPUT)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: a GPU, if any")
    add("--labels-from", default="", metavar="TOPIC", help="train on an external detector's output")
    _add_lidar_options(command)
    _add_window_options(command)


def _add_export(command: ArgumentParser) -> None:
    add = command.add_argument
    help_text = "detr, a lidar model directory (default: shipped), a checkpoint or an .onnx file"
    add("source", nargs="?", type=Path, metavar="SOURCE", help=help_text)
    add("--manifest", type=Path, metavar="FILE", help="the manifest of the .onnx file")
    add("--reach", type=float, metavar="M", help="override the range to each side, in metres")
    add("--candidates", type=int, metavar="N", help="override the number of box proposals")


def _add_doctor(command: ArgumentParser) -> None:
    add = command.add_argument
    help_text = "instead, time this machine's runtime on BAG, and compare it with the FP32 graph"
    add("--accept", type=Path, metavar="BAG", help=help_text)
    add("--seconds", type=float, default=3.0, metavar="S", help="time to listen (default: 3)")
    _add_sensor_options(command, "also check the camera model")
    _add_window_options(command)


def _add_bench(command: ArgumentParser) -> None:
    names = ["speed", "mounting", "calibration", "maps", "camera", "recorder"]
    command.add_argument("name", choices=[*names, "soak", "probability", "score_head"])
    path_list: dict[str, Any] = {"type": Path, "nargs": "+", "default": [], "metavar": "INPUT"}
    command.add_argument("--input", help=f"{_INPUT} (default: simulated)", **path_list)
    _add_settings_options(command)
    add = command.add_argument_group("for calibration").add_argument
    add("--detections", default="", metavar="TOPIC", help="use an external detector's output")
    add("--other-sensor", help="labelled frames of another lidar", **path_list)
    add("--train", help="other drives, for fine-tuning with the calibration loss", **path_list)
    add("--steps", type=int, default=300, metavar="N", help="fine-tuning steps (default: 300)")
    add = command.add_argument_group("for probability").add_argument
    add("--seeds", type=int, default=8, metavar="N", help="times to sample the labels (default: 8)")
    add = command.add_argument_group("for speed").add_argument
    add("--camera", action="store_true", help="also time the camera, alone and with the lidar")
    add = command.add_argument_group("for soak").add_argument
    add("--minutes", type=float, default=30.0, metavar="M", help="duration (default: 30)")


def _add_labelled_options(command: ArgumentParser, default_iou: str) -> None:
    _add_offline(command, "use the camera instead of the lidar")
    add = command.add_mutually_exclusive_group().add_argument
    add("--iou", type=float, help=f"minimum IoU of a true positive (default: {default_iou})")
    add("--distance", type=float, metavar="D", help="or maximum distance, in metres or pixels")


def _add_sensor_options(command: ArgumentParser, camera_help: str) -> None:
    add = command.add_argument
    add("--calibration", metavar="FILE", help="a calibration map to replace the default, or none")
    add("--camera", action=BooleanOptionalAction, help=camera_help)
    add("--image", default="", metavar="TOPIC", help="select an image topic; implies --camera")
    _add_lidar_options(command)


def _add_lidar_options(command: ArgumentParser) -> None:
    _add_settings_options(command)
    command.add_argument("--lidar", default="", metavar="TOPIC", help="select a point cloud topic")


def _add_settings_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--params-file", type=Path, metavar="FILE", help="a ROS parameter file, as for launch")
    add("--namespace", help="the namespace to read from --params-file, if it has several")
    metavar, help_text = "NODE.NAME:=VALUE", "set one parameter; may be repeated"
    add("-p", dest="assignments", action="append", default=[], metavar=metavar, help=help_text)


def _add_window_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--start", type=float, default=0.0, metavar="S", help="seconds after the first frame")
    add("--end", type=float, default=math.inf, metavar="S", help="seconds after the first frame")
    add("--every", type=int, default=1, metavar="N", help="use every Nth frame")


def _parse_seed(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text} is not a non-negative integer")
    return int(text)


def _parse_fraction(text: str) -> float:
    """Parse "2%" or "0.02". A bare "1" is rejected, since it could mean 1% or 100%."""
    text = text.strip()
    fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < fraction <= 1 or text == "1":
        raise ArgumentTypeError(f"{text} must be in (0%, 100%], written as in 2% or 0.02")
    return round(fraction, 12)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0, 2 for invalid input or usage, or 1 for any other failure."""
    arguments = build_parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("calib_perception").setLevel(logging.INFO)
    # A terminated command must also stop its nodes and remove its partial output.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(50_000)  # decoding a message allocates many objects, and no cycles
    try:
        import_module(f"calib_perception.cli.{arguments.command}").run(arguments)
    except (InputError, RuntimeFailure, OSError) as error:
        message, status = str(error), 2 if isinstance(error, InputError) else 1
    except ImportError as error:
        message, status = describe_import_error(error), 1
    except KeyboardInterrupt:
        message, status = "interrupted", 1
    else:
        return 0
    print(f"calib-perception: {message}", file=sys.stderr)
    return status
