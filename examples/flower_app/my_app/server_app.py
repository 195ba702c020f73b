"""The ServerApp, with FedPFN in place of Flower's FedAvg."""

import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from fedalign.strategies import BarrierReport, FedPFN
from my_app.task import load_data, make_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    model = make_model()
    report = BarrierReport(model, load_data(), out=str(context.run_config["out"]))
    strategy = FedPFN(fraction_evaluate=0.5, report=report)
    strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=int(context.run_config["num-server-rounds"]))
