"""Moved to `fedalign.report.series`."""

from fedalign.report.series import LAST_ROUNDS as LAST_ROUNDS
from fedalign.report.series import LAST_TASKS as LAST_TASKS
from fedalign.report.series import Window as Window
