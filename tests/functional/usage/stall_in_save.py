"""Runs grpo.py, but stalls for good in its second save: after the tensors are written, and before the manifest is."""

import sys
import threading
from pathlib import Path

from tests.launch import run_example

STALLED = "stalled in mid-save"


def main(arguments):
    output = Path(arguments[arguments.index("--output") + 1])

    def stall(event, details):
        if event != "open":
            return
        path, mode, _ = details
        if "checkpoint.json" in str(path) and "w" in (mode or "") and any(output.glob("step-*")):
            print(STALLED, flush=True)
            threading.Event().wait()

    sys.addaudithook(stall)
    run_example("grpo.py", *arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
