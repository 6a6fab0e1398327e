"""`calib-perception replay`: run the pipeline on every frame of each input."""

import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path

from calib_perception.cli.job_runner import JobRunner
from calib_perception.cli.options import build_selection, load_settings
from calib_perception.offline.jobs import Job
from calib_perception.offline.replay import RecordingJobs
from calib_perception.utils.files import STAGING_PREFIX, lock_directory, require_new_path


def run(arguments: Namespace) -> None:
    """Write a bag and clips for each input, and print a summary line for each."""
    inputs, output = arguments.inputs, arguments.output
    jobs = JobRunner(arguments, load_settings(arguments), inputs)
    if not (jobs.progress and jobs.progress.directory.exists()):
        require_new_path(output)
    replay = RecordingJobs(jobs.settings, build_selection(arguments)).replay_to_directory
    paths = zip(inputs, _list_output_directories(inputs, output), strict=True)
    tasks = [Job(source, partial(replay, target.absolute()), target) for source, target in paths]
    for task, summary in jobs.run_tasks(tasks).items():
        losses = {
            "clips that could not be written": summary.failed_clip_count,
            "messages lost to damage": summary.damaged_message_count,
        }
        processed_count = sum(len(frames.latencies_s) for frames in summary.frames.values())
        skipped_count = sum(frames.skipped_count for frames in summary.frames.values())
        print(
            f"{task.output_path}: frames {processed_count}, skipped as bad {skipped_count}, "
            f"corner cases {summary.corner_case_count}, clips {summary.clip_count}"
            + "".join(f", {name} {count}" for name, count in losses.items() if count)
        )
    for directory in output.glob(f"{STAGING_PREFIX}*"):  # left by a killed worker
        with lock_directory(directory) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(directory)
    jobs.finish_run("The same command retries the failed inputs.")


def _list_output_directories(inputs: list[Path], output: Path) -> list[Path]:
    """Return one directory per input, numbered if the inputs' names are not unique."""
    names = [path.stem if path.is_file() else path.resolve().name for path in inputs]
    if len(set(names)) < len(names):
        names = [f"{number}_{name}" for number, name in enumerate(names, start=1)]
    return [output / name for name in names] if len(inputs) > 1 else [output]
