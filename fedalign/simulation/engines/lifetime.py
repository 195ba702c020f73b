"""Make sure that no helper process outlives the one that started it."""

import os
import threading
import time
from collections.abc import Callable

_POLL_SECONDS = 0.25


def end_with_parent(parent: int, end: Callable[[], None] = lambda: os._exit(1)) -> None:
    """Call `end` once `parent` is gone, even if it was killed with no chance to clean up."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        end()

    threading.Thread(target=watch, daemon=True).start()
