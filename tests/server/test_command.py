"""`treadle serve`."""

import argparse
import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest

import treadle.models
from server.harness import CHAT, CHAT_PATH
from treadle.cli import main, serve
from treadle_testkit import MockBackend

ON_THE_MOCK = """
import treadle, treadle.cli, treadle_testkit
treadle.registry.register("mock", treadle_testkit.MockBackend)
treadle.cli.main()
"""


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("TREADLE_API_KEY", raising=False)


def refusal(*flags):
    with pytest.raises(SystemExit) as ending:
        main(["serve", *flags])
    assert "\n" not in ending.value.code
    return ending.value.code


def test_it_serves_what_is_named_behind_the_key_until_interrupted(folders):
    names = [str(folder) for folder in folders.values()]
    flags = ["--model", names[0], "--encoder", names[1], "--encoder", names[2], "--port", "0"]
    flags += ["--backend", "mock", "--slots", "2", "--context", "64", "--pages", "6"]
    with subprocess.Popen(
        [sys.executable, "-c", ON_THE_MOCK, "serve", *flags],
        env=os.environ | {"TREADLE_API_KEY": "open-sesame"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            banner = process.stdout.readline()
            assert " at http://127.0.0.1:" in banner, process.stderr.read()
            url = banner.split()[-1].removesuffix("/v1")
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                assert http.get("/v1/models").status_code == 401
                http.headers["authorization"] = "Bearer open-sesame"
                assert [each["id"] for each in http.get("/v1/models").json()["data"]] == names
                assert http.get("/status").json()["chat"]["pages"] == 6
                answer = http.post(CHAT_PATH, json=CHAT | {"model": "", "ignore_eos": True})
                assert answer.json()["usage"]["total_tokens"] == 64
            process.send_signal(signal.SIGINT)
            output = banner + "".join(process.communicate(timeout=60))
        finally:
            process.kill()
    assert process.returncode == 130
    assert not any(word in output for word in ("sesame", "Hello", "Traceback")), output


@pytest.fixture
def never_bound(monkeypatch):
    def bind(self, address):
        raise OSError(0, f"would bind {address[0]}")

    monkeypatch.setattr(socket.socket, "bind", bind)


@pytest.mark.usefixtures("never_bound")
def test_an_open_address_needs_a_key_or_no_auth():
    assert "--no-auth" in refusal("--host", "0.0.0.0")
    for flags in ["--no-auth"], ["--api-key", "k"]:
        assert "would bind 0.0.0.0" in refusal("--host", "0.0.0.0", *flags)


def test_a_port_in_use_or_a_bad_model_is_one_line(mock_cuda, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refusal("--port", str(taken.getsockname()[1]))
    assert str(tmp_path) in refusal("--port", "0", "--backend", "cuda", "--encoder", str(tmp_path))


@pytest.mark.anyio
async def test_with_no_model_named_it_serves_both_defaults(monkeypatch, folders):
    found = treadle.models.locate(folders["chat"])
    monkeypatch.setattr(treadle.models, "locate", lambda name: found)
    serve.add_arguments(parser := argparse.ArgumentParser())
    for flags, names in (
        ([], ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]),
        (["--model", "a/b"], ["a/b"]),
        (["--encoder", "a/b"], ["a/b"]),
    ):
        assert list(await serve._models(MockBackend(), parser.parse_args(flags))) == names


def test_help_needs_no_extra_and_serving_says_how_to_install_it():
    program = "import sys; sys.modules['fastapi'] = None; import treadle.cli; treadle.cli.main()"
    helped, served = (
        subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
        for words in (["serve", "--help"], ["serve", "--port", "0"])
    )
    assert (helped.returncode, served.returncode) == (0, 1)
    assert "extra 'server'" in served.stderr
    assert served.stderr.count("\n") == 1
