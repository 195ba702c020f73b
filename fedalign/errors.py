"""The failures that a user is told about in one message."""

import traceback


class InputError(ValueError):
    """A setting or file is wrong. The command line exits with status 2."""


class RunError(RuntimeError):
    """A run started and could not finish. The command line exits with status 1."""


class DivergedError(RunError):
    """Training produced values that are not finite."""


class WorkerLostError(RunError):
    """A worker process died. Resuming gives the same result."""


def explain(error: BaseException) -> str:
    """`error` as text. An error that fedalign did not foresee gets a line of summary, and then its traceback."""
    if isinstance(error, InputError | RunError):
        return str(error)
    summary = ", ".join([f"{type(error).__name__}: {error}".partition("\n")[0], *getattr(error, "__notes__", [])])
    return "".join([f"{summary}\n", *traceback.format_exception(error)]).rstrip()
