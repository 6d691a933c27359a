"""A pool of ranks that `torchrun` starts once, and that then run one function after another for the tests.

With `device="cuda"` all ranks share one GPU. NCCL treats them as separate hosts that communicate over loopback.
"""

import gc
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed

TIMEOUT_SECONDS = 300
TIMEOUT_AFTER_FAILURE_SECONDS = 5
"""Once a rank has raised, the others may be blocked in a collective."""
REPOSITORY_ROOT = Path(__file__).parents[2]


class Reply(NamedTuple):
    rank: int
    result: Any
    error: str | None


def create_torchrun_options(node_sizes):
    """Return the options of `torchrun` for each node. All nodes meet on the loopback interface."""
    if len(node_sizes) == 1:
        return [["--standalone", f"--nproc-per-node={node_sizes[0]}"]]
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, port = server.getsockname()
    shared_options = [f"--nnodes={len(node_sizes)}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [
        [*shared_options, f"--node-rank={index}", f"--nproc-per-node={size}"] for index, size in enumerate(node_sizes)
    ]


class RankPool:
    """`node_sizes` is a number of ranks, or a tuple with the ranks of each node. Each node has its own `torchrun`."""

    def __init__(self, node_sizes, device):
        node_sizes = node_sizes if isinstance(node_sizes, tuple) else (node_sizes,)
        self.directory = tempfile.TemporaryDirectory()
        self.log_path = Path(self.directory.name, "log")
        with Listener(f"{self.directory.name}/socket") as listener, self.log_path.open("w") as log:
            self.processes = []
            for options in create_torchrun_options(node_sizes):
                torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options]
                command = [*torchrun, "-m", __spec__.name, listener.address, device]
                self.processes.append(subprocess.Popen(command, stdout=log, stderr=log, cwd=REPOSITORY_ROOT))
            listener._listener._socket.settimeout(TIMEOUT_SECONDS)
            self.connections = [listener.accept() for _ in range(sum(node_sizes))]

    def is_running(self):
        return all(process.poll() is None for process in self.processes)

    def run_function(self, function, **arguments):
        """Return the result of `function` on each rank, in rank order. Raise if any rank raises, dies or hangs."""
        for connection in self.connections:
            connection.send((function, arguments))
        replies = self._receive_replies()
        errors = {reply.error for reply in replies}
        have_all_replied = sum(reply.rank >= 0 for reply in replies) == len(self.connections)
        if have_all_replied and errors == {None}:
            return [reply.result for reply in sorted(replies, key=lambda reply: reply.rank)]

        log_tail = self.log_path.read_text()[-800:]
        # Unless all ranks raised the same error, their collectives no longer match, and the pool cannot be reused.
        if not have_all_replied or len(errors) > 1:
            self.close()
        first_error = next((reply.error for reply in replies if reply.error), "the ranks timed out")
        raise AssertionError(f"{first_error}\n{log_tail}")

    def close(self):
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            process.wait()
        self.directory.cleanup()

    def _receive_replies(self):
        """Return the replies that arrive before the timeout. A rank that has died gets one with a `rank` of -1."""
        replies = []
        pending = list(self.connections)
        while pending:
            has_failed = any(reply.error for reply in replies)
            ready = wait(pending, TIMEOUT_AFTER_FAILURE_SECONDS if has_failed else TIMEOUT_SECONDS)
            if not ready:
                break
            pending.remove(ready[0])
            try:
                replies.append(Reply(*pickle.loads(ready[0].recv_bytes())))
            except (EOFError, ConnectionError):
                replies.append(Reply(-1, None, "a rank died"))
        return replies


def serve_requests(address, device):
    """Run, on one rank, each function that arrives from the `RankPool` at `address`."""
    connection = Client(address)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR=device)
    if device == "cuda":
        os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", LOCAL_RANK="0")
        torch.cuda.set_device(0)
        torch.use_deterministic_algorithms(True)
    distributed.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(seconds=TIMEOUT_SECONDS))
    frozen_module_count = 0
    while True:
        function, arguments = connection.recv()
        # `pickle.dumps` copies tensors. `connection.send` would try to share their memory.
        connection.send_bytes(pickle.dumps(call_function(function, arguments)))
        gc.collect()  # frees the models, whose engines have reference cycles
        if len(sys.modules) > frozen_module_count:
            gc.freeze()  # most objects come from imports, and scanning them in each collection would take 0.3 s
            frozen_module_count = len(sys.modules)


def call_function(function, arguments):
    """Return the fields of a `Reply`, as a tuple: on a rank, that class would be pickled as `__main__.Reply`."""
    try:
        return distributed.get_rank(), function(**arguments), None
    except Exception:  # noqa: BLE001 (the test reports it)
        return distributed.get_rank(), None, traceback.format_exc(limit=-9)


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
