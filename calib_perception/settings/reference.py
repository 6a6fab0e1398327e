"""Generator of docs/parameters.md: python -m calib_perception.settings.reference"""

import json

from calib_perception.settings.declaration import iter_settings
from calib_perception.settings.groups import Settings
from calib_perception.settings.parameter_files import NODE_NAMES

_INTRODUCTION = """\
# Parameters

<!-- Generated: python -m calib_perception.settings.reference > docs/parameters.md -->

The nodes and the commands use the same parameter names:

```sh
ros2 launch calib_perception perception.launch.py params_file:=mine.yaml
ros2 param set /lidar_detector score_threshold 0.5
calib-perception replay BAG -o OUT --params-file mine.yaml -p lidar_detector.score_threshold:=0.5
```

[config/perception.yaml](../config/perception.yaml) is a template. A *live* parameter takes effect
with the next frame. The others are read at startup; a detector also accepts them while it is
unconfigured. An invalid value is rejected with the reason.

Launch applies the file's sections for each node's namespace, as ROS does. The commands and
`replay.launch.py` use the namespace that the file names; if several differ, a command needs
`--namespace`. A node name, or a parameter name under `/**`, that is one edit from a name of this
package is rejected as a typo. A name that may belong to another package causes a warning.
"""


def render_reference_page() -> str:
    """Render the parameter reference as Markdown, with one table per node."""
    lines = [_INTRODUCTION]
    for node in NODE_NAMES:
        lines += [f"## {node}", "", "| name | default | allowed | live | description |"]
        lines.append("|---" * 5 + "|")
        for name, spec, default in iter_settings(getattr(Settings(), node)):
            live = "yes" if spec.live else "no"
            cells = f"`{name}`", f"`{json.dumps(default)}`", spec.describe_constraint(), live
            lines.append(f"| {' | '.join(cells)} | {spec.description} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(render_reference_page(), end="")
