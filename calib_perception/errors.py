"""Exceptions whose messages are shown to the user, and their exit statuses."""

import sys
from typing import NamedTuple

_DEFAULT_IMPORT_REMEDY = "activate the environment in which requirements.txt is installed"
"""The usual cause is that ROS runs another interpreter than the one that pip installed into."""
_IMPORT_REMEDIES = {
    "rclpy": "source ROS or, on x86-64 with Python 3.10 to 3.14, install the extra `ros`",
    "torch": "install it, or this package's extra `train`",
    "distributed": "install it, or this package's extra `cluster`",
    "torchvision": "install it with the torch that it matches, or this package's extra `masks`",
    **dict.fromkeys(
        ("netcal", "onnxruntime", "sklearn", "transformers"), "install this package's extra `bench`"
    ),
}


def describe_import_error(error: ImportError) -> str:
    """Describe a failed import, with the interpreter's path and the remedy."""
    cause = f"has no {error.name}" if type(error) is ModuleNotFoundError else f"fails: {error}"
    remedy = _IMPORT_REMEDIES.get(error.name or "", _DEFAULT_IMPORT_REMEDY)
    return f"{sys.executable} {cause}; {remedy}"


def report_failure(error: Exception) -> int:
    """Print the error to stderr, and return its exit status."""
    print(f"error: {error}", file=sys.stderr)
    return 2 if isinstance(error, InputError) else 1


class InputError(Exception):
    """Invalid input or usage. The message names the cause; commands exit with status 2."""


class RuntimeFailure(Exception):
    """An inference runtime or a node has failed; commands exit with status 1."""


class RuntimeUnavailableError(RuntimeFailure):
    """An inference runtime could not be initialized, so no later frame can succeed either."""


class InvalidValueError(InputError, ValueError):
    """An invalid input value, raised by code that does not know its source file."""


class EmptyBagFileError(InputError):
    """A bag file was truncated before the end of its first message."""


class InputProblem(NamedTuple):
    """A problem with a stage's input, which its diagnostics report while it continues."""

    summary: str
    """The same for every problem of one type."""
    detail: str

    def __str__(self) -> str:
        return f"{self.summary}: {self.detail}"
