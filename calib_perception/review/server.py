"""Serve the review page on loopback, and save its marks directly in the clips."""

import json
import re
import secrets
from dataclasses import asdict
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from calib_perception.errors import InputError
from calib_perception.recorder.marks import Marks, MarksUpdate
from calib_perception.recorder.metadata import ClipMetadata, read_clip_id
from calib_perception.review.collection import ReviewClip
from calib_perception.review.pages import render_clip_script, render_index_page

_LOOPBACK = "127.0.0.1"
_MAX_BODY_BYTES = 1_000_000


class ReviewServer(ThreadingHTTPServer):
    """An HTTP server whose URL holds a secret, since any local user or page can open its port."""

    def __init__(self, clips: list[ReviewClip], port: int = 0) -> None:
        try:
            super().__init__((_LOOPBACK, port), _ReviewRequestHandler)
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on port {port}: {error}") from None
        self.clips, self.secret = clips, secrets.token_urlsafe(16)
        self.url = f"http://{_LOOPBACK}:{self.server_port}/{self.secret}/"


def _save_marks(update: MarksUpdate, clips: list[ReviewClip], clip: ReviewClip) -> Marks:
    """Merge `update` into `clip` and its copies, and return the marks of `clip`."""
    if read_clip_id(clip.path, ClipMetadata.load(clip.path)) != clip.id:
        raise InputError(f"{clip.name} has been replaced by another clip of that name")
    for copy in clips:
        if copy.id == clip.id and copy is not clip:
            update.apply(copy.path)
    return update.apply(clip.path)


class _ReviewRequestHandler(BaseHTTPRequestHandler):
    server: ReviewServer

    def do_GET(self) -> None:
        if (route := self._parse_route()) == "":
            self._send_text(HTTPStatus.OK, render_index_page(self.server.clips, True), "text/html")
        elif (index := self._resolve_clip_index(route, "js")) is not None:
            script = render_clip_script(self.server.clips[index], index)
            self._send_text(HTTPStatus.OK, script, "text/javascript")

    def do_PUT(self) -> None:
        if (index := self._resolve_clip_index(self._parse_route(), "marks")) is None:
            return
        try:
            length = int(self.headers["Content-Length"])
            if not 0 <= length <= _MAX_BODY_BYTES:
                raise ValueError(f"Content-Length={length} must be in [0, {_MAX_BODY_BYTES}]")
            update = MarksUpdate.parse(json.loads(self.rfile.read(length)))
            merged = _save_marks(update, self.server.clips, self.server.clips[index])
        except (KeyError, TypeError, ValueError) as error:
            self._send_text(HTTPStatus.BAD_REQUEST, f"invalid marks: {error}")
        except (InputError, OSError) as error:
            self._send_text(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        else:
            self._send_text(HTTPStatus.OK, json.dumps(asdict(merged)), "application/json")

    def log_message(self, format: str, *arguments: Any) -> None:
        """Suppress the request log, so that the URL stays visible in the terminal."""

    def _parse_route(self) -> str | None:
        """Return the path after the secret, or None if the secret is wrong."""
        secret, slash, route = self.path.removeprefix("/").partition("/")
        is_authorized = secrets.compare_digest(secret.encode(), self.server.secret.encode())
        return route if is_authorized and slash else None

    def _resolve_clip_index(self, route: str | None, suffix: str) -> int | None:
        """Return the clip index in `route`, or send a 404 response and return None."""
        parsed = re.fullmatch(rf"([0-9]{{1,9}})\.{suffix}", route or "")
        if parsed and int(parsed[1]) < len(self.server.clips):
            return int(parsed[1])
        self._send_text(HTTPStatus.NOT_FOUND, "use the URL that the command printed")
        return None

    def _send_text(self, status: HTTPStatus, text: str, media_type: str = "text/plain") -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", f"{media_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)
