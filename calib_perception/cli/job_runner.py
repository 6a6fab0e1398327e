"""Run one job per input, locally or on workers, and resume an interrupted run."""

import logging
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from calib_perception.bags.recording import Recording
from calib_perception.cli.options import is_path_setting, list_named_models
from calib_perception.errors import InputError
from calib_perception.evaluation.frames import FrameCollection, FrameReader
from calib_perception.offline.inputs import open_input
from calib_perception.offline.jobs import Job, ResultCache, combine_errors, open_executor, run_jobs
from calib_perception.settings.declaration import iter_settings, replace_settings
from calib_perception.settings.groups import Settings
from calib_perception.settings.sensors import LIDAR

log = logging.getLogger(__name__)

T = TypeVar("T")
_RESULT_INDEPENDENT_OPTIONS = "output", "inputs", "jobs", "cluster", "compare"
_RERUN_REMEDY = "To add the failed inputs, remove it and rerun the command, which reads only them."


class JobRunner:
    """Runs a command's jobs. A failed input is reported after the output has been written."""

    def __init__(self, arguments: Namespace, settings: Settings, inputs: Sequence[Path]) -> None:
        if missing := [path for path in inputs if not path.exists()]:
            raise InputError(f"{missing[0]} does not exist")
        self._arguments, self._inputs, self._open_input = arguments, inputs, cache(open_input)
        absolute_settings, paths = _resolve_paths(settings)
        # A cluster's workers have other working directories.
        self.settings = absolute_settings if arguments.cluster else settings
        self.failures: dict[Path, Exception] = {}
        self.progress: ResultCache | None = None
        if len(inputs) > 1:
            key = {k: v for k, v in vars(arguments).items() if k not in _RESULT_INDEPENDENT_OPTIONS}
            directory = arguments.output.with_name(f"{arguments.output.name}.progress")
            self.progress = ResultCache(directory, repr([key, settings]), paths)

    def iter_recordings(self) -> Iterator[Recording]:
        """Yield the inputs that can be opened. The others are reported when their job runs."""
        for path in self._inputs:
            with suppress(InputError):
                yield self._open_input(path)

    def run_tasks(self, tasks: Sequence[Job[T]]) -> dict[Job[T], T]:
        """Return the results of the tasks that succeed. Raise if all fail."""
        with open_executor(self._arguments.jobs, self._arguments.cluster) as executor:
            if self.progress:
                self.progress.create_directory()
            outcomes = run_jobs(tasks, executor, self.progress, self._open_input).items()
        self.failures = {task.input_path: e for task, e in outcomes if isinstance(e, Exception)}
        results = {task: result for task, result in outcomes if not isinstance(result, Exception)}
        if not results:
            if self.progress:
                self.progress.remove_if_empty()
            raise combine_errors(self.failures, len(tasks))
        return results

    def read_frames(self, reader: FrameReader) -> FrameCollection:
        """Read each distinct input once, and report a model that `-p` names but no job ran."""
        paths: dict[Path, Path] = {}
        for path in self._inputs:
            paths.setdefault(path.resolve(), path)
        if len(paths) < len(self._inputs):
            log.warning("an input is given more than once, and counts once")
        readings = self.run_tasks([Job(path, reader.read_recording) for path in paths.values()])
        sensor_types = {reading.sensor_type for reading in readings.values()}
        if (named := list_named_models(self._arguments)) and sensor_types.isdisjoint(named):
            if named == [LIDAR] and not reader.selection.use_camera:
                raise InputError(
                    "lidar_detector.model is set, but the input has only camera labels or objects"
                )
            log.warning("%s_detector.model is not run, as the other sensor is selected", named[0])
        return FrameCollection.from_parts(
            [(self._open_input(task.input_path), reading) for task, reading in readings.items()]
        )

    def finish_run(self, remedy: str = _RERUN_REMEDY) -> None:
        """Raise if any input failed, else delete the progress. Call after writing the output."""
        if self.failures:
            suffix = f"\n{self._arguments.output} is written from the other inputs. {remedy}"
            raise combine_errors(self.failures, len(self._inputs), suffix)
        if self.progress:
            self.progress.delete_results()


def _resolve_paths(settings: Settings) -> tuple[Settings, list[Path]]:
    """Return `settings` with absolute model and calibration map paths, and the original paths."""
    paths = []

    def resolve_value(name: str, value: Any) -> Any:
        accepts_path = name.rpartition(".")[2] in ("model", "calibration")
        if not accepts_path or name == "calibrator.model" or not is_path_setting(value):
            return value
        paths.append(path := Path(value).expanduser())
        return str(path.absolute())

    values = {name: resolve_value(name, value) for name, _, value in iter_settings(settings)}
    sensors = tuple(
        replace(sensor, overrides=tuple((k, resolve_value(k, v)) for k, v in sensor.overrides))
        for sensor in settings.sensors
    )
    return replace_settings(replace(settings, sensors=sensors), values), paths
