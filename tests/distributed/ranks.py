"""Runs a test file as each rank of a gloo group on the loopback interface."""

import datetime
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist
from helpers import run


def start_ranks(file, count, folder, *arguments):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}

    def one(rank):
        command = sys.executable, file, *arguments, str(rank), str(count)
        return run(*command, cwd=folder, timeout=300, check=False, **environment)

    with ThreadPoolExecutor(count) as threads:
        ends = list(threads.map(one, range(count)))
    assert all(end.stdout.endswith("done\n") for end in ends), "\n".join(e.stderr for e in ends)


@contextmanager
def join_group(rank, count):
    store = Path("store").absolute().as_uri()
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), int(count), int(rank))
    yield int(rank), int(count)
    print("done", flush=True)
    os._exit(0)  # abruptly, as a dead rank would
