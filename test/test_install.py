"""The Makefile's choice of interpreter, and the install where the ROS wheels do not exist."""

import os
import shutil
import subprocess
import sys

import pytest
from factories import ROOT
from packaging.requirements import Requirement

MAKE = shutil.which("make")


def create_interpreter(path, version="(3, 12)", has_rclpy=False):
    """Write a script that runs `-c CODE` in this Python, with another version and executable."""
    rclpy = "sys" if has_rclpy else "None"
    setup = (
        f"import ensurepip, sys; sys.version_info = {version}; sys.executable = '{path}'; "
        f"sys.modules['rclpy'] = {rclpy}"
    )
    path.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{setup}; $2"\n')
    path.chmod(0o755)


@pytest.fixture
def dry_run_make(tmp_path):
    """Run `make -n demo` with only `tmp_path` on the PATH, and with no system Python."""
    for tool in ("find", "sed"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    makefile = (ROOT / "Makefile").read_text().replace("/usr/bin/python3", "/absent/python3")
    (tmp_path / "Makefile").write_text(makefile)

    def run_make(**variables):
        command = [MAKE, "-n", "-f", tmp_path / "Makefile", "demo", f"VENV={tmp_path}/venv"]
        environment = {"PATH": str(tmp_path), **variables}
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        return result.stdout + result.stderr

    return run_make


def test_make_prefers_ros_interpreter_then_3_14_then_python3(dry_run_make, tmp_path):
    create_interpreter(tmp_path / "python3", "(3, 15)")
    assert f'"{tmp_path}/python3" -m venv' in dry_run_make()
    create_interpreter(tmp_path / "python3.14", "(3, 14)")
    assert f'"{tmp_path}/python3.14" -m venv' in dry_run_make()
    create_interpreter(tmp_path / "ros_python", has_rclpy=True)
    (tmp_path / "ros2").write_text(f"#!{tmp_path}/ros_python\n")
    (tmp_path / "ros2").chmod(0o755)
    assert f'"{tmp_path}/ros_python" -m venv' in dry_run_make(ROS_DISTRO="jazzy")


def test_make_skips_pyenv_shim_that_fails_in_checkout(dry_run_make, tmp_path):
    create_interpreter(tmp_path / "global_python")
    shim = f'#!/bin/sh\n[ -e .python-version ] && exit 1\nexec {tmp_path}/global_python "$@"\n'
    (tmp_path / "python3").write_text(shim)
    (tmp_path / "python3").chmod(0o755)
    assert f'"{tmp_path}/global_python" -m venv' in dry_run_make()


def test_make_reports_missing_interpreter_in_one_line(dry_run_make, tmp_path):
    create_interpreter(tmp_path / "python3", "(3, 9)")
    (line,) = dry_run_make().splitlines()
    assert "Install Python 3.14" in line


def test_requirements_replace_tqdm_of_ubuntu_22_04():
    """Its tqdm 4.57 raises TqdmKeyError for `delay`, which most progress bars pass."""
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    requirements = [Requirement(text) for line in lines if (text := line.partition("#")[0])]
    specifiers = {requirement.name: requirement.specifier for requirement in requirements}
    assert "4.57.0" not in specifiers["tqdm"]


def test_aarch64_wheel_builds_without_compiler_and_runs_demo(drive_bag, tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    source, prefix = tmp_path / "source", tmp_path / "prefix"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "out", "*.egg-info"))
    build_script = """
import platform
from setuptools import build_meta
platform.machine = lambda: "aarch64"
assert build_meta.get_requires_for_build_wheel() == []
build_meta.build_wheel("dist")
"""
    environment = os.environ | {"PATH": ""}
    subprocess.run([sys.executable, "-c", build_script], cwd=source, env=environment, check=True)
    (wheel,) = (source / "dist").glob("*-py3-none-any.whl")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*install, "--ignore-installed", "--prefix", prefix, wheel], check=True)

    (package,) = prefix.rglob("*-packages/calib_perception")
    for pattern in ("*.html", "*.jinja"):
        templates = (source / "calib_perception").rglob(pattern)
        assert all((package.parent / path.relative_to(source)).exists() for path in templates)
    demo_script = f"""
import sys
sys.modules["rclpy"] = None
sys.path.insert(0, {str(package.parent)!r})
from calib_perception.cli.main import main
from calib_perception.utils.resources import get_share_path
assert get_share_path("msg").is_relative_to({str(prefix)!r})
sys.exit(main(["demo", {str(drive_bag)!r}, "-o", "out"]))
"""
    output = subprocess.check_output([sys.executable, "-c", demo_script], cwd=tmp_path, text=True)
    assert "offline pipeline" in output
    assert "12 played, 12 processed, 0 bad, 0 dropped" in output
    assert "lost their returns" in (tmp_path / "out/report.html").read_text()
    assert any((tmp_path / "out/clips").iterdir())
    assert (tmp_path / "out/review/index.html").exists()
