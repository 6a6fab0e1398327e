"""Commands on several inputs, with real worker processes and a real Dask scheduler."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from factories import DETECTOR_TOPIC, kill_process, read_payloads, write_detector_bag

from calib_perception.errors import RuntimeFailure
from calib_perception.messages import topics
from calib_perception.offline.jobs import Job, open_executor, run_jobs
from calib_perception.simulation.detector import simulate_detections

DETECTIONS_OPTION = "--detections", DETECTOR_TOPIC


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    options |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "allowed_failures": 2}}
    directory = str(tmp_path_factory.mktemp("workers"))
    with distributed.LocalCluster(
        n_workers=2, local_directory=directory, **options
    ) as local_cluster:
        yield local_cluster.scheduler_address


@pytest.fixture(params=["--jobs", "--cluster"])
def worker_options(request):
    return request.param, 2 if request.param == "--jobs" else request.getfixturevalue("cluster")


@pytest.fixture
def bags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [write_detector_bag(Path(f"b{n}"), simulate_detections(60, n)) for n in range(3)]


def test_parallel_results_equal_serial_results(command, worker_options, bags, drive_bag):
    for root, options in (("serial", ()), ("parallel", worker_options)):
        command("calibrate", *bags, *DETECTIONS_OPTION, "-o", f"{root}/map.json", *options)
        arguments = *bags, *DETECTIONS_OPTION, "--calibration", "serial/map.json", *options
        command("evaluate", *arguments, "-o", f"{root}/report")
        command("tune", *arguments, "--budget", "50%", "-o", f"{root}/tuned.yaml")
        command("replay", drive_bag, drive_bag, "--every", 6, "-o", f"{root}/run", *options)
    for name in ("map.json", "report/metrics.json", "tuned.yaml"):
        assert Path("serial", name).read_bytes() == Path("parallel", name).read_bytes()
    serial = read_payloads(Path("serial/run/2_drive/bag"), topics.OBJECTS)
    parallel = read_payloads(Path("parallel/run/2_drive/bag"), topics.OBJECTS)
    assert serial == parallel != []
    assert not list(Path().rglob("*.progress"))


def test_failed_input_is_reported_and_rerun_reads_only_it(command, bags, caplog):
    shutil.copy(bags[1] / "b1.mcap", "intact")
    (bags[1] / "b1.mcap").write_bytes(b"")
    output = command("evaluate", *bags, *DETECTIONS_OPTION, "-o", "out", status=2)
    assert "1 of 3 inputs failed:\n  b1: cannot read" in output
    metadata = json.loads(Path("out/metrics.json").read_text())
    assert (metadata["frames"], metadata["inputs_left_out"]) == (120, "b1")
    shutil.move("intact", bags[1] / "b1.mcap")
    shutil.rmtree("out")
    command("evaluate", *bags, *DETECTIONS_OPTION, "-o", "out")
    command("evaluate", *bags, *DETECTIONS_OPTION, "-o", "fresh")
    assert caplog.text.count("resuming with 2 of 3") == 1
    assert Path("out/metrics.json").read_text() == Path("fresh/metrics.json").read_text()


def test_replay_resumes_only_with_same_settings(command, bags, detector_map):
    arguments = "replay", *bags, *DETECTIONS_OPTION, "--calibration", detector_map, "-o", "out"
    (bags[2] / "b2.mcap").rename("intact")
    command(*arguments, status=2)
    mtime_ns = Path("out/b0/bag/bag.mcap").stat().st_mtime_ns
    assert "b0 already exists" in command(*arguments, "--every", 2, status=2)
    Path("intact").rename(bags[2] / "b2.mcap")
    shutil.rmtree("out/b1")
    assert command(*arguments).count("frames 60,") == 3
    assert sorted(path.name for path in Path("out").iterdir()) == ["b0", "b1", "b2"]
    assert Path("out/b0/bag/bag.mcap").stat().st_mtime_ns == mtime_ns
    assert "already exists" in command(*arguments, status=2)


def test_killed_worker_fails_only_its_own_input(worker_options, bags, tmp_path):
    jobs = [partial(kill_process, tmp_path / f"kills_{count}", count) for count in (0, 1, 9)]
    option, value = worker_options
    with open_executor(*((value, "") if option == "--jobs" else (1, value))) as executor:
        outcomes = run_jobs(list(map(Job, bags, jobs)), executor, None)
    succeeded, retried, failed = outcomes.values()
    assert (succeeded, retried, type(failed)) == ("b0", "b1", RuntimeFailure)
