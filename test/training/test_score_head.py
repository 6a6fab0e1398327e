"""CaPE training of the score head."""

import pytest

from calib_perception.lidar.model import LidarModel
from calib_perception.offline.inputs import Selection, open_input
from calib_perception.offline.labels import read_labelled_clouds, read_labels

torch = pytest.importorskip("torch")

from calib_perception.lidar.networks.loading import read_weights  # noqa: E402
from calib_perception.training.score_head import FeatureExtractor  # noqa: E402


def test_score_head_reproduces_detection_scores(model, drive_bag):
    bag, extractor = open_input(drive_bag), FeatureExtractor(model)
    frames = list(read_labelled_clouds(bag, read_labels(bag), Selection(stride=6), ""))
    dataset = extractor.extract_from_clouds(frames)
    scores = extractor.head(torch.from_numpy(dataset.inputs)).sigmoid().detach().numpy()
    assert len(scores) > 30
    assert scores == pytest.approx(dataset.frames.detections.scores, abs=0.03)


def test_cape_changes_only_the_score_head(command, drive_bag, model, tmp_path):
    output = command("train", drive_bag, "-o", tmp_path / "m", "--steps", 0, "--cape", "kernel")
    before, after = read_weights(model), read_weights(LidarModel.load(tmp_path / "m"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"class_head.weight", "class_head.bias"}
    assert "with a map from 2 held-out frames" in output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--steps", 0], "at least 1, unless cape"),
        (["--steps", 0, "--scratch", "--cape", "bin"], "--from is needed"),
        (["--preset", "pixor", "--cape", "bin"], "cape is for the preset close_up"),
    ],
)
def test_train_rejects_invalid_cape_options(command, drive_bag, tmp_path, options, cause):
    assert cause in command("train", drive_bag, "-o", tmp_path / "m", *options, status=2)
