"""`calib-perception tune`: choose the monitor's parameters for a clip budget, without labels."""

import logging
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from calib_perception.cli.job_runner import JobRunner
from calib_perception.cli.options import build_selection, is_path_setting, load_settings
from calib_perception.errors import InputError
from calib_perception.evaluation.tuning import (
    BudgetSimulator,
    render_tuning_report,
    tune_min_severity,
)
from calib_perception.offline.jobs import Job
from calib_perception.offline.replay import RecordingJobs
from calib_perception.settings.parameter_files import dump_changed_parameters
from calib_perception.utils.files import require_new_path, write_atomically

log = logging.getLogger(__name__)

_MIN_CLIPS_FOR_STABLE_RESULT = 5


def run(arguments: Namespace) -> None:
    """Write a parameter file and a plot, and print the chosen `min_severity`."""
    if is_path_setting(arguments.calibration):  # the parameter file is used from other directories
        arguments.calibration = str(Path(arguments.calibration).expanduser().absolute())
    settings, output = load_settings(arguments), arguments.output
    budget = arguments.budget or settings.corner_case_monitor.budget
    monitor = replace(settings.corner_case_monitor, budget=budget)
    plot_path = output.with_name(f"{output.stem}_plot.html")
    for path in (output, plot_path):
        require_new_path(path)
    jobs = JobRunner(arguments, settings, arguments.inputs)
    job = RecordingJobs(jobs.settings, build_selection(arguments)).collect_clip_requests
    clip_requests = jobs.run_tasks([Job(path, job) for path in arguments.inputs])
    drives = BudgetSimulator(list(clip_requests.values()), settings.recorder)
    drive_time_s = drives.durations_s.sum()
    clip_duration_s = settings.recorder.seconds_before + settings.recorder.seconds_after
    if not drive_time_s or drive_time_s * budget < clip_duration_s:
        raise InputError(
            f"{100 * budget:g}% of the {drive_time_s:.1f} s of continuous driving is less than one "
            f"clip of {clip_duration_s:g} s. Use more bags, or a larger --budget"
        )
    fractions = drives.sweep_min_severity(monitor)
    monitor = tune_min_severity(drives, monitor, fractions)
    outcome = drives.simulate_recording(monitor)
    rows = {
        "driven": f"{drive_time_s:.0f} s, in {len(drives.severities)} frames",
        "min_severity": f"{monitor.min_severity:g}",
        "in clips": f"{outcome.recorded_fraction:.2%}, from {outcome.flag_count} flags",
        "with no limit": f"{fractions[monitor.min_severity]:.2%}",
    }
    parameters = dump_changed_parameters(replace(settings, corner_case_monitor=monitor))
    report = render_tuning_report(drives, monitor, fractions, outcome, rows)
    with write_atomically(output) as parameter_file, write_atomically(plot_path) as plot_file:
        parameter_file.write_text(parameters, encoding="utf-8")
        plot_file.write_text(report, encoding="utf-8")
    for name, value in (rows | {"parameters": output, "plot": plot_path}).items():
        print(f"{name:>14}  {value}")
    if outcome.recorded_fraction > budget:
        log.warning("sensor faults alone exceed the budget; see the reasons in %s", plot_path)
    elif drive_time_s * budget < _MIN_CLIPS_FOR_STABLE_RESULT * clip_duration_s:
        log.warning("the budget allows few clips of these drives, so min_severity is imprecise")
    jobs.finish_run()
