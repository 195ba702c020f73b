"""The ClientApp. Its one line for fedalign is the call of `apply_mask`."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedalign.clients import apply_mask
from my_app.task import load_data, make_model

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    model, loader = make_model(), load_data(int(context.node_config["partition-id"]))
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    epochs, optimizer = int(context.run_config["local-epochs"]), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    apply_mask(optimizer, model, message, steps=epochs * len(loader))
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch["point"]), batch["label"])
            loss.backward()
            optimizer.step()
    metrics = MetricRecord({"train_loss": loss.item(), "num-examples": len(loader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    partition = int(context.node_config["partition-id"])
    model, loader = make_model(), load_data(partition)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    right = sum(int((model(batch["point"]).argmax(1) == batch["label"]).sum()) for batch in loader)
    metrics = MetricRecord({"accuracy": right / len(loader.dataset), "num-examples": len(loader.dataset)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
