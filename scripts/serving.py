"""Runs `serve` for the scripts that try it."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def served(binary: Path, checkpoint: object, *flags: str) -> Iterator[int]:
    """Gives its port on loopback. At the end, SIGTERM must make it exit with 0."""
    command = [str(binary), "serve", str(checkpoint), "--port=0", *flags]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    assert server.stderr
    try:
        for line in server.stderr:
            if line.startswith("serving on"):
                threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
                yield int(line.rpartition(":")[2])
                break
            sys.stderr.write(line)
    finally:
        server.terminate()
        status = server.wait()
    assert status == 0, f"the server ended with {status}"
