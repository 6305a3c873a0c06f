"""Two mock GPUs and tiny random models. Needs `pip install "treadle[server]" pytest httpx`."""

import pytest
from fastapi.testclient import TestClient
from search import create_app

from treadle_testkit import write_checkpoint

pytestmark = pytest.mark.mock_options(device_count=2)

QUESTION = {
    "text": "Why?",
    "documents": ["It rains.", "Cats purr.", "Looms weave."],
    "max_tokens": 12,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    head = {"architectures": ["BertForSequenceClassification"], "num_labels": 1}
    return (
        write_checkpoint(folder / "embedder", "bert"),
        write_checkpoint(folder / "ranker", "bert", **head),
        write_checkpoint(folder / "llm"),
    )


@pytest.fixture
def client(mock_cuda, models):
    with TestClient(create_app(["cuda:0", "cuda:1"], models)) as client:
        mock_cuda.calls.clear()
        yield client


@pytest.mark.parametrize(("op", "nth"), [("linear", 1), ("sample", 6)], ids=["before", "midway"])
def test_losing_a_gpu_does_not_change_the_answer(client, mock_cuda, op, nth):
    first, second = mock_cuda.device("cuda:0"), mock_cuda.device("cuda:1")
    expected = client.post("/answer", json=QUESTION).text
    steps = first.calls.count("sample")
    second.calls.assert_not_called("sample")

    first.script.fail(op, "device_lost", nth=nth)
    assert client.post("/answer", json=QUESTION).text == expected != ""
    second.calls.assert_called("sample", times=steps - (nth - 1))  # Only what was left.


def test_errors_before_the_stream_get_their_status(client, mock_cuda):
    too_long = client.post("/answer", json=QUESTION | {"max_tokens": 10**6})
    assert too_long.status_code == 400
    assert "do not fit the context" in too_long.json()["error"]

    mock_cuda.script.fail(None, "device_lost")
    assert client.post("/answer", json=QUESTION).status_code == 503
    assert client.post("/search", json=QUESTION).status_code == 503
