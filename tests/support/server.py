"""A real ComfyUI server on loopback, with its own folders."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from safetensors.torch import load_file, save_file

from . import paths

_BOOT_SECONDS = 400
_PROMPT_SECONDS = 900
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class PromptFailed(Exception):
    pass


class Server:
    def __init__(self, base, *, pack=True, wrapper=False, arguments=()):
        self.base = Path(base)
        custom_nodes = self.base / "custom_nodes"
        custom_nodes.mkdir(parents=True, exist_ok=True)
        paths.link(Path(__file__).with_name("probe_nodes"), custom_nodes / "probe_nodes")
        if pack:
            paths.link(paths.ROOT, custom_nodes / "quantloader")
        if wrapper:
            paths.link(paths.WRAPPER, custom_nodes / "ComfyUI-WanVideoWrapper")
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._command = [sys.executable, "main.py", "--cpu", "--listen", "127.0.0.1", "--port", str(port)]
        self._command += ["--base-directory", str(self.base), "--database-url", "sqlite:///:memory:"]
        self._command += ["--disable-api-nodes", "--disable-auto-launch", *arguments]
        if front_end := os.environ.get("QUANTLOADER_FRONTEND"):  # A folder with another comfyui-frontend-package.
            self._command += ["--front-end-root", str(Path(front_end, "comfyui_frontend_package/static").resolve())]

    def __enter__(self):
        with open(self.base / "server.log", "wb") as log:
            environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": ""}
            self.process = subprocess.Popen(self._command, cwd=paths.COMFYUI, env=environment, stdout=log, stderr=log)
        try:
            self._wait(self._is_up, _BOOT_SECONDS)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return (self.base / "server.log").read_text(errors="replace")

    def _is_up(self):
        try:
            return self.request("/system_stats")
        except OSError:
            return None

    def _wait(self, result, seconds):
        deadline = time.monotonic() + seconds
        while not (value := result()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log[-4000:]
            time.sleep(0.1)
        return value

    def request(self, endpoint, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + endpoint, data, {"Content-Type": "application/json"})
        with _direct.open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def add_model(self, name, tensors, folder="diffusion_models", metadata=None):
        path = self.base / "models" / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path, metadata)
        return name

    def queue(self, graph, workflow=None):
        """With a workflow's id, as a browser sends it, that workflow's panels show the run."""
        extra = {"extra_data": {"extra_pnginfo": {"workflow": {"id": workflow}}}} if workflow else {}
        try:
            return self.request("/prompt", {"prompt": graph} | extra)["prompt_id"]
        except urllib.error.HTTPError as error:
            raise PromptFailed(error.read().decode()) from None

    def finish(self, prompt_id):
        """The prompt's outputs, by node id."""
        entry = self._wait(lambda: self.request(f"/history/{prompt_id}").get(prompt_id), _PROMPT_SECONDS)
        for event, details in entry["status"]["messages"]:
            if event == "execution_interrupted":
                raise PromptFailed("interrupted")
            if event == "execution_error":
                failure = PromptFailed(f"{details['exception_type']}: {details['exception_message']}")
                raise failure from RuntimeError("".join(details["traceback"]))
        return entry["outputs"]

    def run(self, graph, workflow=None):
        return self.finish(self.queue(graph, workflow))

    def sample(self, graph, latent=("sampler", 0), workflow=None):
        """Runs the graph, and returns that latent and the calls that each kernel took since the last `sample`."""
        result = self.run(graph | {"result": node("ProbeResult", latent=list(latent))}, workflow)["result"]
        return load_file(result["path"][0])["samples"], result["calls"][0]


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def native_graph(loader, text=4096, latent="1,16,2,8,8", pooled=0, seed=1, model="loader"):
    """Two steps of the stock KSampler at cfg 1, so that each layer runs twice. `model` names the node to sample."""
    return {
        "loader": loader,
        "inputs": node("ProbeInputs", text=text, pooled=pooled, latent=latent),
        "sampler": node(
            "KSampler",
            **{"model": [model, 0], "positive": ["inputs", 0], "negative": ["inputs", 0]},
            **{"latent_image": ["inputs", 1], "seed": seed, "steps": 2, "cfg": 1.0, "denoise": 1.0},
            **{"sampler_name": "euler", "scheduler": "simple"},
        ),
    }
