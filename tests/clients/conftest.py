"""A berthd with SmolLM2, and the ways to reach it."""

import fcntl
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARIES = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
PULLED_NAME = "smollm2-135m-instruct-q8_0"
KEY = "a-key-that-only-these-tests-use"
PATIENCE = 300


@dataclass
class Door:
    """One way into the daemon."""

    url: str
    key: str
    socket: str | None = None

    def http_client(self) -> httpx2.Client:
        return httpx2.Client(transport=httpx2.HTTPTransport(uds=self.socket), timeout=PATIENCE)


def ctl(folder: Path, *arguments: str) -> str:
    command = [str(BINARIES / "ctl"), "--run-dir", str(folder / "run"), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def berthd(config: str) -> Iterator[Path]:
    """Runs a daemon in a folder of its own, whose path is short enough for a socket."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "berth.toml").write_text(f'run_dir = "run"\n{config}')
        (folder / "key").touch(mode=0o600)
        (folder / "key").write_text(KEY)
        with subprocess.Popen([BINARIES / "berthd", "--config", folder / "berth.toml"]) as daemon:
            try:
                deadline = time.monotonic() + PATIENCE
                while not (folder / "run/control.sock").exists():
                    assert daemon.poll() is None, "berthd ended"
                    assert time.monotonic() < deadline, "berthd does not listen"
                    time.sleep(0.05)
                yield folder
            finally:
                daemon.terminate()


def smollm2() -> str:
    """The model's file, in the cache that the Rust tests share and under the same lock."""
    cache = Path(os.environ.get("BERTH_TEST_MODELS", ROOT / "target/test-models")).resolve()
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{PULLED_NAME}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with berthd(f"state_dir = {json.dumps(str(cache))}") as folder:

            def pulled() -> dict[str, str]:
                listed = json.loads(ctl(folder, "--json", "list"))
                return {model["name"]: model["path"] for model in listed}

            if PULLED_NAME not in pulled():
                ctl(folder, "pull", REPOSITORY, "--name", PULLED_NAME)
            return pulled()[PULLED_NAME]


@pytest.fixture(scope="session")
def doors() -> Iterator[dict[str, Door]]:
    model = smollm2()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    config = f"""
        state_dir = "state"
        listen = "{address}"
        api_key_file = "key"

        [models.smol]
        path = {json.dumps(model)}
        aliases = ["org/smol:q8"]
        chat_template = {json.dumps(str(ROOT / "tests/data/chatml-tools.jinja"))}
        temperature = 0
        context = 1024
        threads = 1
    """
    with berthd(config) as folder:
        ctl(folder, "load", "smol")
        yield {
            "socket": Door("http://localhost", "unused", str(folder / "run/api.sock")),
            "tcp": Door(f"http://{address}", KEY),
        }


@pytest.fixture(params=["socket", "tcp"])
def door(request: pytest.FixtureRequest, doors: dict[str, Door]) -> Door:
    return doors[request.param]
