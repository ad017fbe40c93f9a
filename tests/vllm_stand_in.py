"""A stand-in for vLLM's server, with the requests and answers of its version 0.36. It samples with `peft`."""

import json
import threading
from http.server import BaseHTTPRequestHandler

import peft
import torch
import transformers

from tests.loopback import LoopbackServer


class VllmStandIn(LoopbackServer):
    def __init__(self, model):
        self.model, self.adapters, self.loaded, self.requests = model, {}, [], []
        self.takes_adapters = self.gives_ids = self.has_processed_logprobs = True
        self.lock = threading.Lock()
        super().__init__(_Handler)
        self._server.handle_error = lambda *_: None  # after one failure the client drops its other requests
        self.url += "/v1"

    def answer(self, path, body):
        name = body.get("lora_name") or body.get("model")
        if path == "/v1/load_lora_adapter" and self.takes_adapters:
            base = transformers.AutoModelForCausalLM.from_pretrained(self.model)
            self.adapters[name] = peft.PeftModel.from_pretrained(base, body["lora_path"])
            self.loaded.append(name)
            return 200, f"Success: LoRA adapter '{name}' added successfully."
        if name not in self.adapters:
            return 404, json.dumps({"detail": "Not Found"})
        if path == "/v1/unload_lora_adapter":
            del self.adapters[name]
            return 200, f"Success: LoRA adapter '{name}' removed successfully."
        self.requests.append(body)
        return 200, json.dumps({"choices": [self._sample(body, index) for index in range(body["n"])]})

    @torch.no_grad()
    def _sample(self, body, index):
        generator, ids, logprobs = torch.Generator().manual_seed(body["seed"] + index), [], []
        while len(ids) < body["max_tokens"] and not set(ids) & set(body["stop_token_ids"]):
            logits = self.adapters[body["model"]](torch.tensor([body["prompt"] + ids])).logits[0, -1]
            tempered = (logits / body["temperature"]).log_softmax(-1)
            ids.append(int(torch.multinomial(tempered.exp(), 1, generator=generator)))
            logprobs.append(
                float((tempered if self.has_processed_logprobs else logits.log_softmax(-1))[ids[-1]])
            )
        return {
            "index": index,
            "text": "not to be used",
            "finish_reason": "stop" if ids[-1] in body["stop_token_ids"] else "length",
            "token_ids": ids if body["return_token_ids"] and self.gives_ids else None,
            "logprobs": None if body["logprobs"] is None else {"token_logprobs": logprobs},
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(
            200, json.dumps({"data": [{"id": name} for name in ("base", *self.server.owner.adapters)]})
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.owner.lock:
            self._send(*self.server.owner.answer(self.path, body))

    def _send(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
