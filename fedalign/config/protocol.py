"""Settings for which updates meet and when, and for the simulated clock."""

from typing import Annotated, Any

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator

from fedalign.config.base import PATH, Float, Int, OneOf, Section, UsedIf, used_with

# Each built-in protocol's class in fedalign/strategies. Its arguments are the keys of [protocol] with the same names.
PROTOCOLS = {
    "sync": "parts:Protocol",
    "fedbuff": "protocols.fedbuff:FedBuff",
    "fedasync": "protocols.fedasync:FedAsync",
    "gossip": "protocols.gossip:Gossip",
}
GRAPHS = {"ring": "networkx:cycle_graph", "complete": "networkx:complete_graph"}

_GOSSIP = used_with("name", "gossip", PATH, swappable=True)
_NO_FILE = UsedIf("graph_file", lambda protocol: not protocol.graph_file)
_GENERATED = UsedIf("graph", lambda protocol: ":" in protocol.graph)


class ProtocolSettings(Section):
    name: Annotated[str, OneOf(tuple(PROTOCOLS), importable=True)] = "sync"
    """[Which updates meet, and when](protocols.md). Under `fedbuff` and `fedasync` a round is one step of the server,
    and `strategy.fraction` gives the clients at work."""
    buffer: Annotated[Int, used_with("name", "fedbuff", PATH, swappable=True)] = Field(5, ge=1)
    """For `fedbuff`: the arrivals that make one step of the server."""
    mixing_rate: Annotated[Float, used_with("name", "fedasync", PATH, swappable=True)] = Field(0.6, gt=0, le=1)
    """For `fedasync`: the share of the next model that an update with no staleness gets."""
    staleness_power: Annotated[Float, used_with("name", "fedbuff", "fedasync", PATH, swappable=True)] = Field(0.5, ge=0)
    """An update that is τ steps stale is multiplied by 1 / (1 + τ) to this power."""
    graph: Annotated[str | list[list[Int]], _GOSSIP, _NO_FILE] = "ring"
    """For `gossip`: `ring`, `complete`, a networkx generator such as `networkx:random_regular_graph`, or a list of
    edges such as `[[0, 1], [1, 2]]`. It must be undirected and connected, with a node for each client. Weights on its
    edges are not used."""
    graph_args: Annotated[dict[str, Any], _GOSSIP, _NO_FILE, _GENERATED] = {}
    """Keyword arguments for a generator. By default its `n` is the number of clients, and its `seed` is the run's."""
    graph_file: Annotated[str | None, _GOSSIP] = None
    """In place of `graph`: a text file with an edge on each line, as two clients' numbers counted from 0."""
    rescale: Annotated[bool, _GOSSIP] = False
    """For `gossip`: scale each mixed matrix about its mean, back to the mean variance of the matrices that made it."""
    args: Annotated[dict[str, Any], used_with("name", PATH)] = {}
    """Keyword arguments for a protocol given by path. It also gets those of the keys above that it names."""

    @field_validator("graph", mode="wrap")
    @classmethod
    def _check_graph(cls, graph: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            if isinstance(graph, str):
                return OneOf(tuple(GRAPHS), importable=True).match(graph)
            return [[first, second] for first, second in validate(graph)]
        except ValueError as error:
            choices = f"{error}, or" if isinstance(graph, str) else "should be"
            raise ValueError(
                f"{choices} a list of edges such as [[0, 1], [1, 2]]; a file of edges goes in protocol.graph_file"
            ) from None


class ClockSettings(Section):
    seconds_per_example: Float | None = Field(None, ge=0)
    """The simulated seconds in which a device of slowness 1 trains on one example. Unset: 0.01. The
    [clock](protocols.md#the-clock) runs if any key of this table is set, or if the protocol needs it."""
    spread: Float | None = Field(None, ge=0, le=10)
    """Each client's slowness is drawn once, as exp(`spread`·N(0, 1)). Unset: 1."""
    megabits_up: Float | None = Field(None, gt=0)
    """Each client's uplink, in megabits a second. Unset: sending takes no time."""
    megabits_down: Float | None = Field(None, gt=0)
    """Each client's downlink, in megabits a second. Unset: receiving takes no time."""
    file: str | None = None
    """A CSV file with a header, a row for each client, and any of the columns `slowness`, `megabits_up` and
    `megabits_down`. The rows are in the clients' order, unless a column `client` numbers them from 0."""

    @property
    def is_set(self) -> bool:
        return bool(self.model_dump(exclude_none=True))
