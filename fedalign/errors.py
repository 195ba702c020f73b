"""The failures that a user is told about in one message, with no traceback."""


class InputError(ValueError):
    """A setting or file is wrong. The command line exits with status 2."""


class RunError(RuntimeError):
    """A run started and could not finish. The command line exits with status 1."""


class DivergedError(RunError):
    """Training produced values that are not finite."""


class WorkerLostError(RunError):
    """A worker of Flower's runtime died. Resuming on a new runtime gives the same result."""
