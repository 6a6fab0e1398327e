"""The benchmark of CaPE: its scenarios, metrics, baselines, tables and report."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import entropy
from sklearn.linear_model import LogisticRegression

from calib_perception.utils.probability import logit

torch = pytest.importorskip("torch")

from calib_perception.benchmarks.probability import baselines, digits, lane, methods  # noqa: E402


def test_scenarios_match_the_paper():
    z = np.array([5, 25, 45, 65, 95])
    assert digits.SCENARIOS["discrete"](z) == pytest.approx([0.1, 0.3, 0.5, 0.7, 0.9])
    at_29 = [scenario(np.array(29)) for scenario in digits.SCENARIOS.values()]
    assert at_29 == pytest.approx([0.29, 0.5, 0.116, 0.4467, 0.3], abs=1e-4)


def test_metrics_match_their_definitions():
    predicted, true = np.repeat([0.2, 0.8], 10), np.repeat([0.4, 0.8], 10)
    outcomes = np.tile(np.arange(10), 2) >= np.repeat([5, 2], 10)
    expected = {"mse_p": 0.02, "brier": 0.25, "ece": 0.15, "mce": 0.3, "ks": 0.15}
    expected["kl_p"] = entropy([0.4, 0.6], [0.2, 0.8]) / 2
    assert digits.compute_probability_metrics(predicted, outcomes, true) == pytest.approx(expected)


@pytest.mark.parametrize("method", ["temperature", "platt", "dirichlet"])
def test_logistic_calibrators_match_scikit_learn(rng, method):
    true = rng.uniform(0.1, 0.9, 20_000)
    outcomes, predicted = rng.random(len(true)) < true, expit(3 * logit(true) + 1)
    features = logit(predicted)[:, None]
    if method == "dirichlet":
        features = np.log([predicted, 1 - predicted]).T
    reference = LogisticRegression(C=1e6, fit_intercept=method != "temperature")
    expected = reference.fit(features, outcomes).predict_proba(features)[:, 1]
    calibrate = getattr(baselines, f"fit_{method}")(predicted, outcomes)
    assert calibrate(predicted) == pytest.approx(expected, abs=0.005)


def test_mix_n_match_corrects_overconfidence(rng):
    true = rng.uniform(0.1, 0.9, 20_000)
    outcomes, predicted = rng.random(len(true)) < true, expit(3 * logit(true))
    assert np.abs(baselines.fit_mix_n_match(predicted, outcomes)(predicted) - true).mean() < 0.02


def test_losses_match_their_closed_forms_at_zero_logits():
    batch, entropy_nats = (torch.zeros(4), torch.ones(4)), np.log(2)
    assert baselines.compute_mean_focal_loss(2, *batch).item() == pytest.approx(entropy_nats / 4)
    assert baselines.compute_entropy_loss(0.5, *batch).item() == pytest.approx(entropy_nats / 2)
    assert baselines.compute_mmce_loss(3, *batch).item() == pytest.approx(entropy_nats + 1.5)


def test_all_eleven_methods_differ_and_beat_a_constant_prediction():
    task, true = digits.create_digits_task("sigmoid", 0)
    predictions = methods.predict_with_all_methods(replace(task, epochs=5, cape_epochs=3))
    assert (tuple(predictions), len(predictions)) == (methods.METHODS, 11)
    errors = {method: np.mean((scores - true) ** 2) for method, scores in predictions.items()}
    assert max(errors.values()) < true.var() / 2
    assert len(set(errors.values())) == 11


def test_results_average_over_seeds_in_json_and_report():
    def create_trial(value):
        metrics = dict.fromkeys(digits.METRIC_TITLES, value)
        by_method = dict.fromkeys(methods.METHODS, metrics) | {"platt": metrics | {"ks": 0.5}}
        return digits.DigitsTrial(by_method, [0.1] * 91, [0.05] * 91)

    results = digits.DigitsResults({"sigmoid": [create_trial(0.01), create_trial(0.03)]})
    means = results.compute_means()["sigmoid"]
    assert means["cape_bin"] == pytest.approx(dict.fromkeys(digits.METRIC_TITLES, 0.02))
    assert means["platt"]["ks"] == 0.5
    html = results.render_report([["", "all"], ["focal", "1.23"]])
    assert re.findall("<td>platt</td><td>(.*?)<", html) == ["2.00 ± 1.00"] * 5 + ["50.00 ± 0.00"]
    assert html.count("<td>cape_bin</td>") == 6
    assert "<td>focal</td><td>1.23</td>" in html
    assert ">90</text>" in html


@pytest.fixture
def lane_samples(tmp_path):
    """Three equal sequences, with a car that enters the lane at frame 31 and one beyond it."""

    def format_label(frame, track, x, z):
        return f"{frame} {track} Car 0 0 0 1 1 9 9 1.5 1.8 4 {x} 1.6 {z} 0\n"

    crossing = [format_label(frame, 0, 4.5 - 0.1 * frame, 10) for frame in range(60)]
    distant = [format_label(frame, 1, 0, 25) for frame in range(60)]
    (tmp_path / "label_02").mkdir()
    for name in "abc":
        (tmp_path / f"label_02/{name}.txt").write_text("".join(crossing + distant))
    return lane.LaneSamples.from_kitti_tracking(tmp_path)


def test_lane_samples_label_entry_within_two_seconds(lane_samples):
    is_first = lane_samples.sequences == "a"
    # No outcome is observed past frame 39.
    assert lane_samples.enters_lane[is_first].tolist() == [False] * 7 + [True] * 20 + [False] * 36
    assert lane_samples.inputs[is_first][0] == pytest.approx([0.41, 1 / 3, *[-0.1, 0] * 4])


def test_lane_table_scores_each_folds_test_predictions(lane_samples, monkeypatch):
    def predict_with_error(function, tasks, description):
        assert sum(len(task.test) for task in tasks) == len(lane_samples.inputs)
        predictions = (0.1 + 0.8 * task.test.labels.numpy() for task in tasks)
        return [dict.fromkeys(methods.METHODS, scores) for scores in predictions]

    monkeypatch.setattr(methods, "map_in_processes", predict_with_error)
    header, *rows, base_rate = lane.tabulate_brier_scores(lane_samples)
    assert header == ["", "all", "a", "b", "c"]
    assert rows == [[method, *["1.00"] * 4] for method in methods.METHODS]
    assert float(base_rate[1]) == pytest.approx(100 * 20 / 63 * 43 / 63, abs=0.01)
