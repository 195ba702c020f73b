"""One pfl process: `python -m benchmarks.peers.stock.pfl_main JOB.json`. pfl reads its rank from the environment."""

import sys

import torch

from .task import Job

if __name__ == "__main__":
    # As it is imported, pfl would choose NCCL, which refuses several processes on one card.
    join = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda **options: join(**options | {"backend": "gloo"})

    from .pfl_app import main

    main(Job.read(sys.argv[1]))
