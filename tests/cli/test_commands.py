import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import treadle
from treadle.cli import bench, main


def test_info_gives_capabilities_or_the_reason(capsys):
    def broken():
        raise treadle.BackendUnavailableError("loom: no shuttle. Install one")

    with treadle.registry.isolated():
        treadle.registry.register("loom", broken)
        main(["info"])
        text = capsys.readouterr().out
        main(["info", "--json"])
    assert "cpu: available" in text
    assert "loom: unavailable: no shuttle. Install one" in text
    cpu = treadle.ProbeResult(**json.loads(capsys.readouterr().out)["cpu"])
    assert cpu.capabilities == treadle.registry.create("cpu").capabilities()


def test_inspect_lists_tensors_and_escapes_what_the_file_says(tmp_path, capsys):
    path, hostile = tmp_path / "é model.safetensors", "\x1b[2J\n\u202e\x9b"
    save_file({f"w{hostile}": np.ones((64, 32), np.float32)}, path, {f"k{hostile}": hostile})
    main(["inspect", str(path), "--quantize", "q8_0"])
    text = capsys.readouterr().out
    assert re.search(r"w\\x1b\[2J\\n\\u202e\\x9b +\[64, 32\] +F32 +Q8_0 +2\.125 KiB", text)
    assert "2,048 parameters" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "absent\x1b\n.gguf"],
        ["bench", "--backend", "loom"],
        ["warm", "--dtypes", "f7"],
        ["warm", "--ops", "softmx"],
    ],
)
def test_an_error_is_one_line_and_a_failing_exit(arguments):
    with pytest.raises(SystemExit, match=r"^treadle: ") as stop:
        main(arguments)
    assert stop.value.code.isprintable()


def test_bench_times_each_format_within_the_memory_limit(capsys, monkeypatch):
    monkeypatch.setenv("TREADLE_MEMORY_LIMIT", "32MiB")
    monkeypatch.setattr(bench, "_SIZE", 1024)
    monkeypatch.setattr(bench, "_ROUNDS", 1)
    main(["bench", "--backend", "cpu"])
    rows = re.findall(r"(Q\w+) +([\d.]+) GB/s +(\d+) GOP/s +(\d+) GOP/s", capsys.readouterr().out)
    assert [row[0] for row in rows] == ["Q8_0", "Q4_K", "Q4_0", "Q1_0"]
