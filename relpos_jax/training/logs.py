"""metrics.jsonl, its mirror for TensorBoard, and the progress bar."""

import contextlib
import json
import logging
import os
import socket
import tempfile
import time
from typing import Any

import tqdm
from etils import epath
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from relpos_jax.runs.folder import Folder
from relpos_jax.storage import atomic, remote

logger = logging.getLogger(__name__)

_UPLOAD_EVERY_SECONDS = 60


class Logs:
    """Logs from `step` on. Rows of later steps go, since those steps will be taken again."""

    def __init__(self, folder: Folder, step: int, steps: int) -> None:
        self._folder, self._first, self._steps = folder, step, steps
        self._metrics, events = folder.metrics, folder.events
        if folder.is_remote:  # which cannot append
            self._staging = tempfile.TemporaryDirectory(prefix="relpos-")
            local = Folder(self._staging.name)
            self._metrics, events = local.metrics, local.events
        rows = []
        for line in folder.metrics.read_bytes().splitlines() if folder.metrics.exists() else []:
            with contextlib.suppress(ValueError):  # a line that a crash cut short
                rows.append(json.loads(line))
        rows = [row for row in rows if row["step"] <= step]
        atomic.write(self._metrics, "".join(json.dumps(row) + "\n" for row in rows).encode())
        folder.events.rmtree(missing_ok=True)
        events.mkdir()
        # The library's own writers use a thread, and block for ever once a full disk kills that.
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
        self._events = RecordWriter((events / name).open("wb"))
        self._add_event(file_version="brain.Event:2")
        for row in rows:
            self._mirror(row)
        self._started = self._uploaded = time.monotonic()
        self._bar = tqdm.tqdm(
            total=steps, initial=step, unit="step", dynamic_ncols=True, disable=None
        )

    def advance(self, loss: float, tokens_per_second: float) -> None:
        """Moves the progress bar one step on."""
        self._bar.set_postfix_str(f"loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s", False)
        self._bar.update()

    def write(self, row: dict[str, Any]) -> None:
        """Appends a row, and has it on disk before any checkpoint of its step can be."""
        with self._metrics.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._mirror(row)
        self._events.flush()
        if time.monotonic() - self._uploaded > _UPLOAD_EVERY_SECONDS:
            self.upload()
        step = row["step"]
        line = f"step {step}/{self._steps}: loss {row['loss']:.4f}"
        if "valid_loss" in row:
            line += f", validation loss {row['valid_loss']:.4f}"
        if self._bar.disable:  # not a terminal
            left = (time.monotonic() - self._started) * (self._steps - step) / (step - self._first)
            speed = f"{row['tokens_per_second']:,.0f} tokens/s"
            logger.info("%s, %s, %s left", line, speed, tqdm.tqdm.format_interval(left))
        elif "valid_loss" in row:
            self._bar.clear()
            logger.info("%s", line)

    def upload(self) -> None:
        """Brings a remote folder up to date, unless another trainer has taken the folder over."""
        if self._folder.is_remote:
            self._folder.check_claim()
            self._events.flush()
            remote.copy(epath.Path(self._staging.name), self._folder.path)
        self._uploaded = time.monotonic()

    def close(self) -> None:
        """Ends the progress bar and the event file."""
        self._bar.close()
        self._events.close()
        if self._folder.is_remote:
            self._staging.cleanup()

    def _mirror(self, row: dict[str, Any]) -> None:
        values = [{"tag": tag, "simple_value": x} for tag, x in row.items() if tag != "step"]
        self._add_event(step=row["step"], summary={"value": values})

    def _add_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
