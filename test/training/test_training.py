"""`train` and `export`, through the command line."""

import json
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from subprocess import PIPE, Popen
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from factories import ROOT, make_labels, read_payloads, write_kitti

from calib_perception.datasets.frames import ScanRecording
from calib_perception.evaluation.training_record import TrainingRecord
from calib_perception.lidar.detector import create_lidar_network
from calib_perception.lidar.model import LidarModel
from calib_perception.messages import topics
from calib_perception.messages.objects import decode_objects
from calib_perception.offline.inputs import save_recording
from calib_perception.runtime.cpu import CpuRuntime
from calib_perception.training.data import split_frames
from calib_perception.training.recipe import PRESETS, Recipe

torch = pytest.importorskip("torch")

from calib_perception.lidar.networks.loading import read_weights  # noqa: E402
from calib_perception.training import loop  # noqa: E402
from calib_perception.training.optimization import Trainer  # noqa: E402

SHORT_RUN = "--steps", 4, "--batch-size", 4


@pytest.fixture
def replay_model(command, drive_bag, tmp_path):
    """A function that returns a model's detections in the first frame of the drive."""

    def run_replay(model_directory):
        setting = f"lidar_detector.model:={model_directory}"
        command("replay", drive_bag, "-o", tmp_path / "run", "-p", setting, "--every", 12)
        return decode_objects(read_payloads(tmp_path / "run/bag", topics.OBJECTS)[0])

    return run_replay


def test_shipped_recipe_matches_the_shipped_manifest(model):
    recipe = Recipe.from_document(yaml.safe_load((ROOT / "config/training.yaml").read_text()))
    assert recipe.to_manifest() == model.manifest


def test_train_writes_a_calibrated_model(command, drive_bag, model, replay_model, tmp_path):
    output = command("train", drive_bag, "-o", tmp_path / "tuned", *SHORT_RUN, "--device", "cpu")
    tuned = LidarModel.load(tmp_path / "tuned")
    assert [path.name for path in tmp_path.iterdir()] == ["tuned"]
    assert tuned.id != model.id
    assert tuned.manifest.licence == model.manifest.licence, (
        "it is derived from the shipped weights"
    )
    assert "Bird's-eye AP at IoU 0.7" in output
    assert "Held-out frames: 2." in (tuned.directory / "card.md").read_text()
    assert str(ROOT).encode() not in tuned.graph_path.read_bytes()
    detections = replay_model(tuned.directory)
    assert (detections.model_id, bool(detections.map_id)) == (tuned.id, True)
    assert len(detections.filter_by_score(0.5)) > 5
    assert TrainingRecord.load(tuned.directory).hashes > TrainingRecord.load(model.directory).hashes
    renamed = shutil.copytree(drive_bag, tmp_path / "renamed")
    options = (
        "-p",
        f"lidar_detector.model:={tuned.directory}",
        "--end",
        0.1,
        "-o",
        tmp_path / "report",
    )
    assert "The model was trained on 1 of these 1 drives" in command("evaluate", renamed, *options)


def test_train_rejects_unreviewed_drafts(command, drive_bag, tmp_path):
    command("review", "--sample", 6, drive_bag, "-o", tmp_path / "drafts")
    output = command("train", tmp_path / "drafts", "-o", tmp_path / "tuned", *SHORT_RUN, status=2)
    assert "6 are drafts that nobody has changed or checked" in output


def test_train_from_scratch_accepts_custom_classes(command, scans, replay_model, tmp_path):
    def rename_classes(scan):
        names = np.where(scan.truth.classes == "car", "Tug", "Ground Crew")
        return replace(scan, truth=replace(scan.truth, classes=names))

    save_recording(
        ScanRecording("apron", list(map(rename_classes, scans)), len(scans)), tmp_path / "apron"
    )
    arguments = "train", tmp_path / "apron", "-o", tmp_path / "tuned", "--scratch", *SHORT_RUN
    output = command(*arguments, status=2)
    assert "the labels have ground crew, tug. Choose with --classes" in output
    command(*arguments, "--classes", "TUG, Ground Crew")
    assert replay_model(tmp_path / "tuned").model_classes == ("tug", "ground crew")
    assert LidarModel.load(tmp_path / "tuned").manifest.licence == "unstated"


def test_initialize_network_matches_class_heads_by_name(model):
    recipe = Recipe.from_document(
        {"classes": ["bus", "cyclist", "car"], "width": model.manifest.width}
    )
    new, old = loop.initialize_network(recipe, model).state_dict(), read_weights(model)
    for name in ("class_head.weight", "score_head.bias"):
        assert torch.equal(new[name][1:], old[name][[2, 0]])
    assert torch.equal(new["box_head.weight"], old["box_head.weight"])


def test_pixor_preset_trains_exports_and_runs(command, drive_bag, replay_model, tmp_path):
    assert PRESETS["pixor"]["grid"].shape == (700, 800, 36)
    (tmp_path / "small.yaml").write_text(
        "grid: {encoding: pixor, x: [0, 14], y: [-8, 8], z: [-0.77, 2.73], cell_size: 0.1}\n"
        "crop_cells: 48\ncandidates: 64"
    )
    options = "--preset", "pixor", "--config", tmp_path / "small.yaml", "--calibration-loss", 1
    command("train", drive_bag, "-o", tmp_path / "pixor", *options, *SHORT_RUN)
    pixor = LidarModel.load(tmp_path / "pixor")
    assert replay_model(pixor.directory).model_id == pixor.id

    image = np.random.default_rng(0).integers(128, 256, (1, 140, 160, 36), np.uint8)
    outputs = CpuRuntime(pixor.graph_path.read_bytes(), 1, reduced_precision=False).run(
        {"input": image}
    )
    _, logits, _ = create_lidar_network(pixor).build_torch_module()(torch.from_numpy(image))
    assert outputs["logits"].max(axis=1) == pytest.approx(logits.amax(1).detach().numpy(), abs=1e-3)


def test_checkpoint_resumes_and_exports(command, drive_bag, model, tmp_path, monkeypatch):
    progress_values, train_step = [], Trainer.train_step

    def interrupt_third_step(trainer, crops, progress):
        progress_values.append(progress)
        if len(progress_values) == 3:
            raise KeyboardInterrupt
        return train_step(trainer, crops, progress)

    monkeypatch.setattr(Trainer, "train_step", interrupt_third_step)
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL_S", 0)
    arguments = "train", drive_bag, "-o", tmp_path / "tuned", *SHORT_RUN
    command(*arguments, status=1)
    (checkpoint,) = tmp_path.iterdir()
    command("export", checkpoint, "-o", tmp_path / "early")
    command(*arguments)

    assert progress_values == [0.125, 0.375, 0.625, 0.625, 0.875]
    paths = model.directory, tmp_path / "early", tmp_path / "tuned"
    counts = [read_weights(LidarModel.load(path))["merge.1.num_batches_tracked"] for path in paths]
    assert np.diff(counts).tolist() == [2, 2]
    assert not checkpoint.exists()


def test_export_copies_calibration_map_only_for_same_id(command, model, replay_model, tmp_path):
    command("export", "-o", tmp_path / "fewer", "--candidates", 64)
    assert replay_model(tmp_path / "fewer").model_id == model.id
    assert "needs a calibration.json" in command("export", "-o", tmp_path / "near", "--reach", 30)
    assert json.loads((tmp_path / "near/manifest.json").read_text())["input"]["x"] == [-30.4, 30.4]


@pytest.mark.parametrize(
    ("drive_sizes", "expected"),
    [
        ([10, 2, 10, 3], "bbddd"),
        ([20], "aaaa"),
        ([30, 1], "aaaaab"),
        ([5, 5], "bb"),
        ([5] * 5, "aaaaa"),
    ],
)
def test_split_frames_holds_out_a_fifth_by_drive_if_possible(drive_sizes, expected):
    drives = np.repeat(list("abcde")[: len(drive_sizes)], drive_sizes)
    frames = [
        SimpleNamespace(ground_truth=make_labels([], drive=d), index=i)
        for i, d in enumerate(drives)
    ]
    training, held_out = split_frames(frames)
    assert "".join(frame.ground_truth.drive for frame in held_out) == expected
    assert sorted(frame.index for frame in training + held_out) == list(range(len(frames)))


def test_train_rejects_leakage_of_a_held_out_drive(command, tmp_path):
    for name in ("train", "test"):
        (write_kitti(tmp_path / name) / "drives.csv").write_text("frame,drive\n0,drive 9")
    (tmp_path / "recipe.yaml").write_text("sources: {real: {folders: [train]}}\nheld_out: [test]")
    output = command(
        "train", tmp_path, "--config", tmp_path / "recipe.yaml", "-o", tmp_path / "m", status=2
    )
    assert "train contains held_out or validation drives: drive 9" in output


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("step: 5", "unknown setting step; did you mean steps?"),
        ("steps: 0", "steps=0 must be at least 1"),
        ("learning_rate: fast", "could not convert"),
        ("classes: car", "must be a list"),
        ("generated: {horse: 1}", "generated has horse"),
        ("width: 16", "width=16, but"),
        ("- steps", "is not a recipe"),
    ],
)
def test_train_rejects_an_invalid_recipe(command, drive_bag, tmp_path, recipe, message):
    (tmp_path / "recipe.yaml").write_text(recipe)
    arguments = "--config", tmp_path / "recipe.yaml", "-o", tmp_path / "m"
    assert message in command("train", drive_bag, *arguments, status=2)


def test_train_enforces_frame_and_point_limits(command, drive_bag, tmp_path, monkeypatch):
    arguments = "train", drive_bag, "-o", tmp_path / "m"
    assert "needs 6 labelled frames" in command(*arguments, "--every", 4, status=2)
    monkeypatch.setattr("calib_perception.training.data._MAX_TOTAL_POINTS", 500_000)
    assert "subsample them with --every" in command(*arguments, status=2)


def test_sigterm_is_reported_and_keeps_the_checkpoint(drive_bag, tmp_path):
    script = """
from calib_perception.cli.main import main
from calib_perception.training import loop
loop._CHECKPOINT_INTERVAL_S = 0
raise SystemExit(main())
"""
    arguments = "train", drive_bag, "-o", tmp_path / "m", "--batch-size", "2"
    with Popen(
        [sys.executable, "-c", script, *arguments], stderr=PIPE, start_new_session=True
    ) as process:
        while process.poll() is None and not any(tmp_path.glob("*.checkpoint")):
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.communicate(timeout=60)[1].endswith(b"calib-perception: interrupted\n")
    assert any(tmp_path.glob("*.checkpoint"))
