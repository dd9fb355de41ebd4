"""`build_messages` with the real `openai` client, against a mock server in this process."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest

from recontext import Backbone, Recipe, Segment
from tests.helpers import doc_examples, tiny_models


class _ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        message = {"role": "assistant", "content": f"Reply {len(self.server.requests)}."}
        body = json.dumps({"object": "chat.completion", "choices": [{"index": 0, "message": message}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def api_requests(monkeypatch):
    """Point the `openai` client at a mock server, and return the (path, body) of the requests that it receives."""
    with HTTPServer(("127.0.0.1", 0), _ChatHandler) as server:
        server.requests = []
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "mock")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield server.requests
        server.shutdown()
        thread.join()


def test_api_receives_labelled_evidence_and_its_own_earlier_reply(api_requests):
    segments = [Segment("I live in Porto now.", label="Caroline, 7 May")]
    document = tiny_models.get_backbone().read(segments, system="Be exact.")
    result = None
    with openai.OpenAI() as client:
        for question in ("Where does Caroline live?", "Since when?"):
            result = document.ask(question, Recipe(heads=tiny_models.HEADS), max_new_tokens=0, after=result)
            completion = client.chat.completions.create(model="mock", messages=result.build_messages())
            result = result.with_answer(completion.choices[0].message.content)

    assert result.answer == "Reply 2."
    (path, first_body), (_, second_body) = api_requests
    assert path == "/v1/chat/completions"
    system, first_question, reply, second_question = second_body["messages"]
    assert first_body["messages"] == [system, first_question]
    assert system == {"role": "system", "content": "Be exact."}
    assert reply == {"role": "assistant", "content": "Reply 1."}
    assert document.text in first_question["content"]
    assert second_question["content"].startswith(
        "Evidence from the document:\n- Caroline, 7 May: I live in Porto now.\n\nQuestion: Since when?"
    )


def test_documented_conversation_examples_run(api_requests, monkeypatch):
    backbone = tiny_models.build_backbone()
    monkeypatch.setattr("recontext.backbone._PROFILED_ITEMS", 2)
    monkeypatch.setattr(Backbone, "load", lambda *_, **__: backbone)
    blocks = doc_examples.read_code_blocks(doc_examples.ROOT / "docs/integrations.md", "python")
    variables, _ = doc_examples.run_example("\n".join(block for block in blocks if "lm_eval" not in block))
    assert len(variables["second"].history) == 1
    assert variables["answered"].answer == "Reply 1."
    assert api_requests[0][1]["messages"] == variables["answered"].build_messages()
