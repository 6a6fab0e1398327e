"""Evaluate a launch file as `ros2 launch` does on a ROS from apt, and print its nodes as JSON.

Usage: python launch_in_system_python.py LAUNCH_FILE [NAME:=VALUE ...]

Only the standard library and the dependencies in package.xml can be imported. `launch` and
`launch_ros` are not on PyPI, so they are replaced by classes that record their arguments.
"""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

MANIFEST = ElementTree.parse(Path(__file__).parents[2] / "package.xml")
ALLOWED_MODULES = {
    "calib_perception",
    *sys.stdlib_module_names,
    *(
        element.text.removeprefix("python3-")
        for tag in ("depend", "exec_depend")
        for element in MANIFEST.iter(tag)
    ),
}


class ImportBlocker:
    """A meta path finder that rejects undeclared modules."""

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in ALLOWED_MODULES and not name.startswith("_sysconfigdata"):
            raise ModuleNotFoundError(f"{name} is not declared in package.xml", name=name)


def declare_argument(name, default_value, description):
    arguments.setdefault(name, default_value)


arguments = dict(argument.split(":=") for argument in sys.argv[2:])
for module_name in [name for name in sys.modules if name.partition(".")[0] not in ALLOWED_MODULES]:
    if module_name != "__main__":  # imported by a .pth file
        del sys.modules[module_name]
sys.meta_path.insert(0, ImportBlocker())
sys.modules |= {
    "launch": SimpleNamespace(LaunchDescription=list, Action=object),
    "launch.actions": SimpleNamespace(
        DeclareLaunchArgument=declare_argument,
        OpaqueFunction=lambda function: function,
        Shutdown=dict,
    ),
    "launch.substitutions": SimpleNamespace(
        LaunchConfiguration=lambda name: SimpleNamespace(perform=lambda context: arguments[name])
    ),
    "launch_ros.actions": SimpleNamespace(Node=dict),
    "launch_ros.parameter_descriptions": SimpleNamespace(ParameterValue=lambda value, **_: value),
}
*_, create_actions = runpy.run_path(sys.argv[1])["generate_launch_description"]()
print(json.dumps(create_actions(None), default=str))
