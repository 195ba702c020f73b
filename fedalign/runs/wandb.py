"""Moved to `fedalign.runs._loggers`."""

from fedalign.runs._loggers import WandbLog as WandbLog
