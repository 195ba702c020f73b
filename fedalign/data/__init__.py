"""Data sets, their division among clients, task streams and batches."""

from fedalign.data.dataset import Data, load_data
from fedalign.data.federation import Federation

__all__ = ["Data", "Federation", "load_data"]
