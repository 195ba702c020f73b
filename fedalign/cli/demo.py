"""`fedalign demo`."""

from pathlib import Path

from fedalign.cli.compare import SeedsOption, compare_and_print
from fedalign.cli.options import OutOption, SetOption


def command(seeds: SeedsOption = 1, settings: SetOption = None, out: OutOption = None) -> None:
    """Compare FedAvg, FedPFN and FedPNU on data inside the package."""
    from fedalign.config import ready_configs

    # By path, so that a file named quickstart in the working directory does not stand in.
    compare_and_print(ready_configs()["quickstart"], settings or [], out or Path("runs", "demo"), seeds=seeds)
