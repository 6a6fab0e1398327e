"""`calib-perception convert`: write a KITTI or COCO data set as a labelled bag."""

from argparse import Namespace

from calib_perception.datasets.layouts import SUPPORTED_LAYOUTS, open_dataset
from calib_perception.errors import InputError
from calib_perception.offline.inputs import save_recording
from calib_perception.utils.files import require_new_path


def run(arguments: Namespace) -> None:
    """Write the bag, and print the message count of each topic."""
    require_new_path(arguments.output)
    if (recording := open_dataset(arguments.dataset, arguments.results)) is None:
        raise InputError(f"{arguments.dataset} has no {SUPPORTED_LAYOUTS}")
    save_recording(recording, arguments.output)
    print(f"{arguments.output} holds:")
    for topic, count in recording.message_counts.items():
        print(f"{count:8}  {topic.name:32}{topic.type}")
