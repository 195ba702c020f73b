"""Send messages through any Flower Grid without holding a whole round's replies, and note the nodes' hardware."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedalign.clients import messages
from fedalign.clients.messages import State, encode, wrap
from fedalign.clients.scoring import Measurement
from fedalign.config import Config
from fedalign.errors import RunError, WorkerLostError
from fedalign.runs.experiment import Experiment
from fedalign.strategies.nodes import find_nodes, follow_nodes
from fedalign.training.hardware import NO_GPU_HINT

_WAVE = 64
_NODE_WAIT_SECONDS = 600
# A piece of scoring is sent this often, and each time is given this many times as long.
_ATTEMPTS, _PATIENCE = 6, 4
_UNAVAILABLE = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE, ErrorCode.NODE_UNAVAILABLE)
# Flower's simulation keeps handing work to a Ray actor that died, so leaving its clients out would skew the run.
_LOST_ACTOR = ("ActorDiedError", "ActorUnavailableError", "RayActorError", "ray.exceptions.OutOfMemoryError")
_logger = logging.getLogger("fedalign")


class Exchange:
    """The server's line to the nodes of `grid`, for training messages and for measurements."""

    def __init__(self, grid: Grid, experiment: Experiment) -> None:
        self.grid, self._entries = grid, experiment.entries
        self._timeout = experiment.config.strategy.timeout
        # Flower goes on listing a node that hangs, and for a minute one that was killed.
        self._unanswering: set[int] = set()
        # The embedded engine's nodes are there at once, and it yields replies as they come.
        self._embedded: bool = getattr(grid, "embedded", False)
        self.nodes = (
            list(grid.get_node_ids()) if self._embedded else find_nodes(grid, 1, _NODE_WAIT_SECONDS, roll_call=True)
        )
        self.pack: Callable[[State], ArrayRecord] = wrap if self._embedded else encode
        """Makes the cheapest array record that this grid can carry."""
        self.device: torch.device = getattr(grid, "device", torch.device("cpu"))
        """Where tensors can stay on their way to the clients and back."""

    def begin_round(self) -> None:
        """Bring `nodes` up to date, since a node may leave, join or be replaced at any time."""
        self._unanswering.clear()
        self._read_nodes()

    def send(self, tasks: Iterable[Message], timeout: float | None) -> Iterator[Message]:
        """Yield the replies to `tasks`. A late or lost reply is an error reply or missing; any other fault raises."""
        unsent = iter(tasks)
        for wave in [unsent] if self._embedded else iter(lambda: list(islice(unsent, _WAVE)), []):
            for reply in self.grid.send_and_receive(wave, timeout=timeout):
                if reply.has_error() and reply.error.code not in _UNAVAILABLE:
                    reason = str(reply.error.reason)
                    if any(sign in reason for sign in _LOST_ACTOR):
                        raise WorkerLostError(f"a Ray worker died: {reason.splitlines()[0]}")
                    raise RunError(f"a client failed: {reason}")
                yield reply

    def measure(self, jobs: Sequence[Measurement]) -> list[dict[str, Any]]:
        """The jobs' results, in their order. A job that is lost, or later than `strategy.timeout`, is sent again."""
        results: dict[int, dict[str, Any]] = {}
        timeout, waiting = self._timeout, list(range(len(jobs)))
        for attempt in range(1, _ATTEMPTS + 1):
            self._read_nodes()
            nodes = [node for node in self.nodes if node not in self._unanswering] or self.nodes
            asked = {index: nodes[place % len(nodes)] for place, index in enumerate(waiting)}
            cause = f"no reply within {timeout:g} s"
            for reply in self.send((self._message(index, jobs[index], asked[index]) for index in asked), timeout):
                if reply.has_error():
                    cause = str(reply.error.reason)
                else:
                    text = reply.content.config_records[messages.RESULT]["json"]
                    results[int(reply.metadata.group_id)] = json.loads(str(text))
            if not (waiting := [index for index in waiting if index not in results]):
                return [results[index] for index in range(len(jobs))]
            self._unanswering.update(asked[index] for index in waiting)
            if attempt < _ATTEMPTS:
                _logger.warning("%d of %d pieces of scoring are sent again: %s", len(waiting), len(jobs), cause)
            # The timeout was chosen for training, and a barrier's path may honestly take far longer.
            timeout *= _PATIENCE
        raise RunError(f"scoring the model failed {_ATTEMPTS} times: {cause}")

    def _read_nodes(self) -> None:
        if not self._embedded:
            self.nodes = follow_nodes(self.grid, self.nodes, 1, _NODE_WAIT_SECONDS)

    def _message(self, index: int, job: Measurement, node: int) -> Message:
        config = ConfigRecord({**self._entries, "job": json.dumps(job.details)})
        content = RecordDict({messages.ARRAYS: job.arrays, messages.CONFIG: config})
        for key, record in ((messages.PATH_END, job.path_end), (messages.KEPT_LOCAL, job.kept)):
            if record is not None:
                content[key] = record
        return Message(content, node, MessageType.EVALUATE, group_id=str(index))


class ClientHardware:
    """Gathers where the clients really trained, from their replies, and warns of a slow or unrepeatable setup.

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
