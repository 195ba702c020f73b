"""Moved to `fedalign.runs._loggers`."""

from fedalign.runs._loggers import TensorBoardLog as TensorBoardLog
