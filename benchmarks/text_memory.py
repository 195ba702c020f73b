"""The memory that a character of text costs a run, which should stay under 6 bytes.

One short run trains on a small text and another on a large one. The difference between their peaks, over that between
their lengths, leaves out what Python, PyTorch and the model take. It needs Linux, and no data.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.command import Command
from benchmarks.processes import contained, failure
from benchmarks.results import heading, markdown_table, new_results

LIMIT = 6
SMALL = 1_000_000
SETTINGS = {"data.name": "text", "model.name": "gpt", "model.width": 8, "model.depth": 1, "rounds": 1}
SETTINGS |= {"client.steps": 1, "client.batch_size": 2, "partition.clients": 4, "engine.workers": 0}
ALPHABETS = {"Latin": range(ord("a"), ord("z") + 1), "Chinese": range(0x4E00, 0x4E00 + 3_000)}


def write_text(file: Path, alphabet: range, characters: int) -> None:
    """Words from a list of 5,000, a piece at a time, so that this process stays smaller than the run."""
    rng = np.random.default_rng(0)
    words = ["".join(map(chr, rng.choice(alphabet, 1 + at % 7))) for at in range(5_000)]
    piece = " ".join(rng.choice(words, SMALL // 4))[:SMALL]
    with file.open("w", encoding="utf-8") as stream:
        stream.writelines([piece] * (characters // SMALL))


def peak_bytes(alphabet: range, characters: int, more: dict[str, str]) -> int:
    with tempfile.TemporaryDirectory() as folder, contained():
        write_text(file := Path(folder, "text.txt"), alphabet, characters)
        command = Command.start(SETTINGS | more | {"data.root": str(file)}, Path(folder))
        # The kernel's own record, since sampling could miss a brief peak.
        _, status, usage = os.wait4(command.process.pid, 0)
        if status:
            raise failure("fedalign failed", command.log)
    return usage.ru_maxrss * 1024


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.text_memory", description=__doc__)
    parser.add_argument("--millions", type=int, default=400, help="characters in the large text (default: %(default)s)")
    parser.add_argument("--tokenizer", help="read Latin text with this Hugging Face tokeniser, and not by character")
    options = parser.parse_args()
    results, large, rows, costs = new_results("benchmarks.text_memory"), options.millions * SMALL, [], []
    more = {"data.tokenizer": options.tokenizer} if options.tokenizer else {}
    for name in ["Latin"] if more else ALPHABETS:
        low, high = (peak_bytes(ALPHABETS[name], size, more) for size in (SMALL, large))
        costs.append((high - low) / (large - SMALL))
        rows.append([name, f"{low / 1e6:,.0f}", f"{high / 1e6:,.0f}", f"{costs[-1]:.1f}"])
    header = ("Text", "Peak with 1 million characters, MB", f"With {options.millions} million, MB", "Bytes a character")
    print(heading(results), markdown_table(header, rows), sep="\n\n")
    return int(max(costs) >= LIMIT)


if __name__ == "__main__":
    raise SystemExit(main())
