"""Free ports on the loopback address, for weight groups."""

import socket

import torch.distributed as dist

HOST = "127.0.0.1"


def free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def shared_port():
    port = [free_port()]
    dist.broadcast_object_list(port)
    return port[0]
