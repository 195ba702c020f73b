"""Where the clients really trained, from their replies. The server's own machine may say nothing about that."""

import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from flwr.app import Message

from fedalign.clients import messages
from fedalign.config import Config
from fedalign.training.hardware import NO_GPU_HINT

_logger = logging.getLogger("fedalign")


class ClientHardware:
    """Gathers the hardware that replies report, and warns of a slow or unrepeatable setup.

    Unless `is_recorded`, it gives no figures: they depend on which clients trained.
    """

    def __init__(self, config: Config, *, is_recorded: bool) -> None:
        self._is_recorded = is_recorded
        self._wants_a_gpu = config.engine.device == "auto" and torch.cuda.is_available()
        self._engine = config.engine
        self._steps = self._eager_steps = 0
        self._seen: dict[str, dict[str, Any]] = {}
        self._said: set[str] = set()

    def watch(self, replies: Iterable[Message]) -> Iterator[Message]:
        """Pass the `replies` on, noting the hardware in each."""
        for reply in replies:
            record: Any = reply.content.get(messages.HARDWARE) if reply.has_content() else None
            if record is not None:
                self._steps += record.get("steps", 0)
                self._eager_steps += record.get("eager-steps", 0)
                if (text := record["json"]) not in self._seen:
                    self._seen[text] = json.loads(text)
                    self._warn(self._seen[text])
            yield reply

    def figures(self) -> dict[str, Any]:
        """The entries of the summary's `hardware`. Clients that differ give "cpu+cuda"."""
        if not (self._is_recorded and (seen := list(self._seen.values()))):
            return {}
        values = {key: sorted({entries[key] for entries in seen} - {""}) for key in seen[0]}
        summary: dict[str, Any] = {key: "+".join(values[key]) for key in ("device", "convolutions")}
        summary |= {"gpus": values["gpu"], "lanes": values["lanes"][-1], "captured": values["captured"] == [True]}
        if self._steps:
            summary["eager_share"] = round(self._eager_steps / self._steps, 4)
        if False in values["repeats"]:
            summary["repeats"] = False
        return summary | ({"eager_because": "; ".join(values["eager-because"])} if values["eager-because"] else {})

    def _warn(self, entries: dict[str, Any]) -> None:
        if (reason := entries["eager-because"]) and self._engine.capture:
            self._warn_once(f"Steps run eagerly, which is slower than on captured lanes: {reason}")
        if self._wants_a_gpu and entries["device"] == "cpu":
            self._warn_once(f"This machine has a GPU, but clients train on the CPU. {NO_GPU_HINT}")
        if self._engine.deterministic and not entries["repeats"]:
            self._warn_once(
                "This run will not repeat exactly: one client, trained twice, gave two results. "
                "The model or a local method uses a kernel that has no deterministic form, or keeps hidden state"
            )

    def _warn_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            _logger.warning(warning)
