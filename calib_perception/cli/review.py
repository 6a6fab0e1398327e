"""`calib-perception review`: view, mark and export clips, or sample frames to label."""

from argparse import Namespace
from contextlib import suppress

from calib_perception.cli.options import build_frame_reader, load_settings
from calib_perception.errors import InputError
from calib_perception.offline.inputs import open_input
from calib_perception.review.collection import find_clips, import_marks
from calib_perception.review.export import export_kept_frames
from calib_perception.review.pages import INDEX_FILE, write_pages
from calib_perception.review.server import ReviewServer
from calib_perception.utils.files import require_new_path, write_atomically


def run(arguments: Namespace) -> None:
    """Sample frames if --sample is given, else review clips."""
    for path in filter(None, (arguments.output, arguments.export)):
        require_new_path(path)
    (_review_clips if arguments.sample is None else _sample_frames)(arguments)


def _review_clips(arguments: Namespace) -> None:
    if len(arguments.inputs) > 1:
        raise InputError("review takes one directory of clips; several inputs need --sample")
    clips = find_clips(arguments.inputs[0])
    if arguments.marks:
        print(f"merged the marks of {import_marks(clips, arguments.marks)} clips")
    if arguments.export:
        with write_atomically(arguments.export) as directory:
            count = export_kept_frames(clips, directory)
        print(f"{arguments.export}: {count} frames, whose labels are drafts to be corrected")
    if arguments.output:
        with write_atomically(arguments.output) as directory:
            write_pages(clips, directory)
        print(f"{len(clips)} clips: {arguments.output / INDEX_FILE}")
    if not (arguments.marks or arguments.export or arguments.output):
        with ReviewServer(clips, arguments.port) as server, suppress(KeyboardInterrupt):
            print(f"{len(clips)} clips: {server.url}\nCtrl-C stops the server.", flush=True)
            server.serve_forever()


def _sample_frames(arguments: Namespace) -> None:
    from calib_perception.review.sampling import export_sample  # a slow import

    if not (output := arguments.export or arguments.output):
        raise InputError("--sample needs an output directory: pass -o DIR")
    recordings = [open_input(path) for path in arguments.inputs]
    reader = build_frame_reader(arguments, load_settings(arguments))
    with write_atomically(output) as directory:
        count = export_sample(recordings, reader, arguments.sample, directory, arguments.seed)
    summary = f"{output}: {count} random frames, whose labels are drafts."
    print(summary, "Correct every box in labelCloud.")
