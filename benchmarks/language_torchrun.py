"""torchrun on this machine alone. torchrun's own meeting point would listen on every address. Linux only.

python benchmarks/language_torchrun.py --nproc-per-node 2 grpo_language.py
"""

import os
import socket
import sys

from torch.distributed import TCPStore, run
from torch.distributed.elastic.multiprocessing.api import SignalException

if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    try:
        run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])  # which joins that store
    except SignalException as stop:  # torchrun itself ends Ctrl-C with a traceback
        sys.exit(128 + stop.sigval)
