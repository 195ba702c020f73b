"""The model that a client would use, and its loss on the client's own training examples."""

from typing import Any

from fedalign import fusion
from fedalign.clients import messages
from fedalign.clients.messages import State
from fedalign.clients.tasks import lane_task
from fedalign.clients.workbench import Workbench
from fedalign.methods.assembly import storage_keys
from fedalign.seeding import numpy_rng
from fedalign.training.hardware import true_float32
from fedalign.training.lane import MethodTask
from fedalign.training.schedules import epoch_steps


def own_model(bench: Workbench, job: dict[str, Any], model: State, own: State) -> State:
    """The model that `job` scores, given the global `model` and any `own` tensors of its client."""
    for name, method in bench.configured_methods.items():
        if method.overrides("personalise") and job["kind"] == "clients":
            [client], key = job["clients"], storage_keys(bench.config)[name]
            prefix = f"{messages.part_record(key, messages.CLIENT_STATE)}/"
            state = {name.removeprefix(prefix): one for name, one in own.items() if name.startswith(prefix)}
            start = model | {name: one for name, one in own.items() if not name.startswith(prefix)}
            entries = {"server-round": job["round"], "client": client, "lr": bench.config.client.lr}
            sent = MethodTask(method, bench.like_weights(state))
            return bench.lanes.personalise(lane_task(bench, entries, bench.like_weights(start), methods=[sent]))
    return model | own


@true_float32()
def training_loss(bench: Workbench, number: int, client: int, model: State) -> dict[str, Any]:
    """What `client` reports to a sampler before round `number`: the loss of `model` over one epoch of its batches."""
    federation, size = bench.experiment.federation, bench.batch_size
    task, rng = federation.task_of(number), numpy_rng(bench.config.seed, "poll", number, client)
    steps = epoch_steps(examples := federation.client_size(client, task), size)
    batches = federation.client_batches(
        client, task, batch_size=size, steps=steps, rng=rng, device=bench.device, channels_last=bench.channels_last
    )
    bench.load(model)
    return {"loss": fusion.score(bench.model, batches).loss, messages.EXAMPLES: examples}
