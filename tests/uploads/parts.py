"""A user's codecs, mods and methods."""

import torch
from flwr.app import Array

from fedalign.codecs import Codec
from fedalign.methods import LocalMethod
from fedalign.strategies import FedPFN


class RandomK(Codec):
    """Both sides draw the same entries from the global generator, so no index is sent."""

    error_feedback = True

    def __init__(self, share=0.5):
        self.share = share

    def chosen(self, context, device):
        return torch.randperm(context.size)[: int(self.share * context.size)].to(device)

    def encode(self, update, context):
        assert sum(context.sizes.values()) == len(update)
        values = update[self.chosen(context, update.device)]
        update.zero_()
        return {"values": values}

    def decode(self, encoded, context):
        values = encoded["values"]
        return values.new_zeros(context.size).index_copy(0, self.chosen(context, values.device), values)


class Short(RandomK):
    def decode(self, encoded, context):
        return encoded["values"]


class Bare(RandomK):
    def encode(self, update, context):
        return update


class Brain(RandomK):
    def encode(self, update, context):
        return {"values": update.bfloat16()}


class OneWay(Codec):
    def encode(self, update, context):
        return {"values": update}


class ReadsReplies(FedPFN):
    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        assert all(list(reply.content["arrays"]) == list(self.round.start) for reply in replies)
        return super().aggregate_train(server_round, replies)


class Idle(LocalMethod):
    def end(self, client):
        pass


class MovesEverything(LocalMethod):
    def end(self, client):
        client.weights["head.bias"].data += 0.01


def reads_the_head(message, context, call_next):
    reply = call_next(message, context)
    assert reply.content["arrays"]["head.bias"].numpy().shape == (3,)
    return reply


def shifts_the_head(message, context, call_next):
    reply = call_next(message, context)
    reply.content["arrays"]["head.bias"] = Array(reply.content["arrays"]["head.bias"].numpy() + 0.01)
    return reply


def widens_the_head(message, context, call_next):
    reply = call_next(message, context)
    reply.content["arrays"]["head.bias"] = Array(reply.content["arrays"]["head.bias"].numpy().astype("float64"))
    return reply


def drops_the_head(message, context, call_next):
    reply = call_next(message, context)
    del reply.content["arrays"]["head.bias"]
    return reply
