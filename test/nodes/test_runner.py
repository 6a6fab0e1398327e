"""The live runner's worker thread, and the parsing of diagnostics."""

import threading
from functools import partial

from diagnostic_msgs.msg import DiagnosticStatus, KeyValue

from calib_perception.nodes.diagnostics import CounterKey, NodeStatus
from calib_perception.nodes.runner import LatestTaskWorker


def test_worker_runs_latest_task_and_counts_replaced_ones():
    processed, started, released = [], threading.Event(), threading.Event()

    def process_item(item):
        started.set()
        released.wait(10)
        processed.append(item)

    worker = LatestTaskWorker()
    worker.submit(partial(process_item, 1))
    started.wait(10)
    for item in (2, 3, 4):
        worker.submit(partial(process_item, item))
    released.set()
    worker.close()
    assert (processed, worker.skipped_count) == ([1, 4], 2)


def test_worker_keeps_task_exception():
    worker = LatestTaskWorker()
    worker.submit(lambda: 1 / 0)
    worker.close()
    assert isinstance(worker.error, ZeroDivisionError)


def test_status_parses_counters_and_tolerates_other_packages_values():
    values = {"frames processed": "3", "messages received": "n/a", "points": "7"}
    pairs = [KeyValue(key=key, value=value) for key, value in values.items()]
    message = DiagnosticStatus(level=DiagnosticStatus.ERROR, message="disk full", values=pairs)
    expected_values = values | {CounterKey.FRAMES_PROCESSED: 3}
    assert NodeStatus.from_message(message) == NodeStatus("disk full", expected_values, True)
    assert NodeStatus.from_message(DiagnosticStatus(message="ok")) == NodeStatus(None, {})
