"""The failures that a user is told about in one message."""

import traceback

from fedalign.util.secrets import redacted


class InputError(ValueError):
    """A setting or file is wrong. The command line exits with status 2."""


class RunError(RuntimeError):
    """A run started and could not finish. The command line exits with status 1."""


class DivergedError(RunError):
    """Training produced values that are not finite."""


class WorkerLostError(RunError):
    """A worker process died. Resuming gives the same result."""


def explain(error: BaseException) -> str:
    """`error` as text, without secrets. An error that fedalign did not foresee gets a summary line and a traceback."""
    if isinstance(error, InputError | RunError):
        return redacted(str(error))
    summary = ", ".join([f"{type(error).__name__}: {error}".partition("\n")[0], *getattr(error, "__notes__", [])])
    return redacted("".join([f"{summary}\n", *traceback.format_exception(error)]).rstrip())
