"""What a ClientApp of your own needs to work with fedalign's strategies."""

from typing import Any

import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from fedalign.clients.messages import RESULT, ROLL_CALL, read_mask
from fedalign.errors import InputError
from fedalign.masks import Anchors
from fedalign.training.freezing import Freezer


def apply_mask(
    optimizer: torch.optim.Optimizer, model: nn.Module, message: Message, *, steps: int | None = None
) -> None:
    """Put the mask in `message` on a fresh `optimizer`. Under a strategy with no mask this does nothing.

    Call it once the message's weights are in `model` and the model is on its device. FedPNU also needs `steps`,
    the number of optimiser steps to come: after half of them it reverses the mask and clears the optimiser's state.
    Under `Anchored` it also writes the anchors into `model`, which may therefore hold first weights of its own.
    """
    masks = (read_mask(record) for record in message.content.config_records.values())
    mask = next((mask for mask in masks if mask is not None), None)
    if mask is None:
        return
    if mask.reverses and steps is None:
        raise InputError("FedPNU reverses its mask half-way: pass apply_mask(..., steps=epochs * len(loader))")
    if isinstance(mask, Anchors):
        model.load_state_dict(mask.placed(dict(model.named_parameters())), strict=False)
    freezer = Freezer(mask, dict(model.named_parameters()))
    freezer.hold()
    switch, taken = freezer.switch_step(steps or 0), 0

    def restore(*_: Any) -> None:
        nonlocal taken
        freezer.restore()
        taken += 1
        if taken == switch:
            freezer.hold(reverse=True)
            optimizer.state.clear()
            # Adagrad makes its state in its constructor, not in its first step.
            if isinstance(optimizer, torch.optim.Adagrad):
                optimizer.state.update(torch.optim.Adagrad(optimizer.param_groups, **optimizer.defaults).state)

    optimizer.register_step_pre_hook(lambda *_: freezer.hide_gradients())
    optimizer.register_step_post_hook(restore)


def answer_roll_call(app: ClientApp) -> None:
    """Let a strategy with `roll_call=True` ask each node of `app` for its `partition-id`, so that cohorts repeat."""

    @app.query(ROLL_CALL)
    def roll_call(message: Message, context: Context) -> Message:
        keys = [key for key in ("partition-id", "num-partitions") if key in context.node_config]
        answer = ConfigRecord({key: int(context.node_config[key]) for key in keys})
        return Message(RecordDict({RESULT: answer}), reply_to=message)
