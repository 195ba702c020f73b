"""A Flower app after Flower's PyTorch quickstart, with its data already in memory and no evaluation."""

import time

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch.nn.functional import cross_entropy

from .task import Job, initial_model, make_model, make_optimizer, shuffled_share, training_set, write_result

client_app = ClientApp()
server_app = ServerApp()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    job = Job.read(str(context.run_config["job"]))
    model = make_model(job.model, job.tuned)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = make_optimizer(model.parameters(), job.lr, job=job)
    images, labels = training_set(job.data_file, job.device)
    warm_up = message.content["config"]["server-round"] == 1
    share = shuffled_share(job, int(context.node_config["partition-id"]), warm_up=warm_up)
    # Indexing whole batches is faster than the DataLoader that most apps use.
    for batch in share.split(job.batch_size):
        optimizer.zero_grad()
        cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(share)})}
    return Message(RecordDict(reply), reply_to=message)


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    job = Job.read(str(context.run_config["job"]))
    marks: list[float] = []

    def mark_time(server_round: int, arrays: ArrayRecord) -> None:
        """Flower calls this before the first round and after each."""
        marks.append(time.time())

    def count_examples(replies: list[RecordDict], key: str) -> MetricRecord:
        return MetricRecord({"examples": sum(reply["metrics"][key] for reply in replies)})

    strategy = FedAvg(
        fraction_train=job.per_round / job.clients,
        fraction_evaluate=0.0,
        min_train_nodes=job.per_round,
        min_available_nodes=job.clients,
        train_metrics_aggr_fn=count_examples,
    )
    initial = ArrayRecord(initial_model(job).state_dict())
    result = strategy.start(grid, initial, num_rounds=1 + job.timed_rounds, evaluate_fn=mark_time)
    examples = [metrics["examples"] for metrics in result.train_metrics_clientapp.values()]
    write_result(job, result.arrays.to_torch_state_dict(), marks, examples)
