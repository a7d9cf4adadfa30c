"""A server in a process of its own, and the manual's recipes for updating one."""

import contextlib
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import requests
import torch.distributed as dist
import uvicorn

from tests.functional.ports import HOST, free_port, shared_port
from tests.launch import ROOT
from tests.ranks import run_ranks

TIMEOUT = 240


def _serve(make_app, port):
    app = make_app()
    server = uvicorn.Server(uvicorn.Config(app, host=HOST, port=port, log_level="warning"))

    @app.post("/test/stop")
    async def stop():
        server.should_exit = server.force_exit = True

    server.run()


@contextlib.contextmanager
def serving(make_app):
    """Yields the URL."""
    port = free_port()
    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(run_ranks, 1, _serve, make_app, port, timeout=TIMEOUT)
        while not _is_listening(port):
            assert not server.done(), server.exception()
            time.sleep(0.1)
        try:
            yield f"http://{HOST}:{port}"
        finally:
            with contextlib.suppress(requests.RequestException):  # then `result` says why
                requests.post(f"http://{HOST}:{port}/test/stop", timeout=TIMEOUT)
            server.result()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def ask(url, route, **fields):
    """The first rank calls one of the server's routes for tests, and every rank gets the answer."""
    answer = [None]
    if dist.get_rank() == 0:
        response = requests.post(f"{url}/test/{route}", json=fields, timeout=TIMEOUT)
        response.raise_for_status()
        answer = [response.json()]
    dist.broadcast_object_list(answer)
    return answer[0]


def follow_recipe(heading, **given):
    """Runs the Python under a heading of docs/guides/weight-sync.md, and returns its variables."""
    section = (ROOT / "docs/guides/weight-sync.md").read_text().split(f"\n## {heading}\n")[1]
    variables = {"host": HOST, "port": shared_port(), "workers": 1, **given}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], variables)
    return variables
