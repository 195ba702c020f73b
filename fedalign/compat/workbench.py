"""`fedalign.merging.workbench`."""

from fedalign.commands.model_set import BATCH_SIZE, Member
from fedalign.commands.model_set import ModelSet as Workbench
from fedalign.data.batching import Passes

__all__ = ["BATCH_SIZE", "Member", "Passes", "Workbench"]
