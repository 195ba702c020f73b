"""The one ClientApp. A reply depends on its message alone, so any node can play any client."""

import json
from typing import Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedalign import messages
from fedalign.clients import scoring, tasks
from fedalign.clients.own_app import answer_roll_call
from fedalign.clients.workbench import workbench_for
from fedalign.hardware import single_threaded
from fedalign.seeding import seeded_globals

app = ClientApp()
answer_roll_call(app)


@app.train()
def train(message: Message, context: Context) -> Message:
    with single_threaded():
        return Message(tasks.train(workbench_for(message, context), message.content), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    job_text = str(message.content.config_records[messages.CONFIG]["job"])
    states: dict[str, Any] = {key: messages.decode(record) for key, record in message.content.array_records.items()}
    with single_threaded():
        bench = workbench_for(message, context)
        with seeded_globals(bench.config.seed, "measure", job_text, device=bench.device):
            result = scoring.measure(
                bench, json.loads(job_text), states[messages.ARRAYS], states.get(messages.PATH_END)
            )
    return Message(RecordDict({messages.RESULT: ConfigRecord({"json": json.dumps(result)})}), reply_to=message)
