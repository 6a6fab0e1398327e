"""`calib-perception export`: create a model directory from DETR, weights or an ONNX graph."""

import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from calib_perception.camera.detr_model import export_detr
from calib_perception.errors import InputError
from calib_perception.evaluation.training_record import TrainingRecord
from calib_perception.lidar.model import LidarManifest, LidarModel
from calib_perception.lidar.tensors import bind_tensors
from calib_perception.pipeline import LidarPipeline
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.settings.groups import NO_CALIBRATION, DetectorSettings
from calib_perception.simulation.drive import SimulatedDrive
from calib_perception.simulation.lidar import Lidar
from calib_perception.utils.files import require_new_path, translate_field_errors, write_atomically
from calib_perception.utils.resources import SHIPPED_LIDAR_MODEL


def run(arguments: Namespace) -> None:
    """Write the model directory, and print the model's id."""
    source, output = arguments.source or SHIPPED_LIDAR_MODEL, arguments.output
    require_new_path(output)
    has_overrides = arguments.reach is not None or arguments.candidates is not None
    if str(source) == "detr" and not source.exists():
        if arguments.manifest or has_overrides:
            raise InputError("--manifest, --reach and --candidates apply only to lidar models")
        with write_atomically(output) as directory:
            model_id = export_detr(directory).id
        print(f"{output} is written: model {model_id}.")
        return
    if not source.exists():
        raise InputError(f"{source} does not exist")
    is_graph = source.suffix.lower() == ".onnx"
    if is_graph != bool(arguments.manifest):
        raise InputError("an .onnx file needs --manifest, and no other source accepts it")
    if is_graph and has_overrides:
        raise InputError("--reach and --candidates need weights, and cannot change an .onnx file")
    with write_atomically(output) as directory:
        (_package_graph if is_graph else _export_weights)(source, arguments, directory)
        # Run one scan, so that a model that cannot run is never written.
        settings = DetectorSettings(model=str(directory), calibration=NO_CALIBRATION, runtime="cpu")
        (scan,) = SimulatedDrive(frames=1, lidar=Lidar(columns=150))
        LidarPipeline(settings).process(Cloud(scan.header, scan.points[:, :3]))
    model = LidarModel.load(output)
    print(f"{output} is written: model {model.id}.")
    if not model.default_map_path.exists():
        print("It needs a calibration.json, which `calibrate` fits.")


def _package_graph(graph_path: Path, arguments: Namespace, directory: Path) -> None:
    model = LidarModel(directory, LidarManifest.load(arguments.manifest))
    bind_tensors(model.manifest, graph_path)  # before copying, so that errors name the user's file
    model.save_manifest()
    shutil.copyfile(graph_path, model.graph_path)


def _export_weights(source: Path, arguments: Namespace, directory: Path) -> None:
    from calib_perception.lidar.networks.loading import read_weights, restore_network
    from calib_perception.training.serialization import read_checkpoint, write_model

    if original := LidarModel.load(source) if source.is_dir() else None:
        manifest, weights = original.manifest, read_weights(original)
    else:
        checkpoint = read_checkpoint(source)
        manifest, weights = checkpoint["manifest"], checkpoint["network"]
    with translate_field_errors(Path("the new manifest")):
        if arguments.candidates is not None:
            manifest = replace(manifest, candidates=arguments.candidates)
        if arguments.reach is not None:
            manifest = manifest.resize_grid(arguments.reach)
    model = write_model(restore_network(manifest, weights, source), manifest, directory)
    if original and (record := TrainingRecord.load(original.directory)):
        record.save(directory)
    if original and original.id == model.id and original.default_map_path.exists():
        shutil.copyfile(original.default_map_path, model.default_map_path)
