"""A run's TensorBoard events."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch.utils.tensorboard.summary import hparams

from ppo_lab.storage.config import flatten
from ppo_lab.storage.event_file import InlineWriter

_NUMBERS = (float, int, np.floating, np.integer)
_LAYOUT = {
    "PPO Lab": {
        "return": ["Multiline", ["rollout/ep_rew_mean", "eval/mean_reward"]],
        "losses": ["Multiline", ["train/policy_gradient_loss", "train/value_loss", "train/entropy_loss"]],
        "seconds an iteration": ["Multiline", ["time/collect_s", "time/values_s", "time/update_s"]],
    }
}


class Events(TensorBoardOutputFormat):
    """Writes a step's scalars as one event, which costs a fraction of one event each."""

    writer: InlineWriter

    def __init__(self, folder: str, purge_step: int | None = None) -> None:
        self.writer, self._is_closed = InlineWriter(folder), False
        self._ahead: dict[str, Any] = {}
        # This event makes an open TensorBoard drop the steps from `purge_step` on. It skips the first one in a run.
        for _ in range(0 if purge_step is None else 2):
            self.writer.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), purge_step)

    def describe(self, settings: Mapping[str, Any]) -> None:
        """Fill the HParams and Custom Scalars tabs.

        The summary that lists the columns is left out: TensorBoard would take one run's for all of them.
        """
        shown = {
            name: value if isinstance(value, (int, float, str)) else json.dumps(value)
            for name, value in flatten(settings).items()
        }
        self.writer.file_writer.add_summary(hparams(shown, {})[1])
        self.writer.add_custom_scalars(_LAYOUT)

    def add(self, scalars: Mapping[str, Any], step: int) -> None:
        event = Event()
        add_value = event.summary.value.add
        for tag, value in scalars.items():
            add_value(tag=tag, simple_value=value)
        self.writer.file_writer.add_event(event, step)

    def position(self) -> tuple[str, int]:
        records = self.writer.file_writer.event_writer
        return records.name, records.size

    def write_ahead(self, logger: Logger, step: int) -> None:
        """Write what the logger holds now, and not again when it is dumped.

        SB3 dumps an update's statistics a rollout later, and those of the last update never.
        """
        self.write(logger.name_to_value, logger.name_to_excluded, step)
        self._ahead = dict(logger.name_to_value)

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        ahead, self._ahead = self._ahead, {}
        new = {
            key: value
            for key, value in key_values.items()
            if "tensorboard" not in (key_excluded.get(key) or ()) and not (key in ahead and ahead[key] is value)
        }
        if scalars := {key: value for key, value in new.items() if isinstance(value, _NUMBERS)}:
            self.add(scalars, step)
        if others := {key: value for key, value in new.items() if not isinstance(value, _NUMBERS)}:
            super().write(others, dict.fromkeys(others, ("",)), step)

    def flush(self) -> None:
        self.writer.flush()
