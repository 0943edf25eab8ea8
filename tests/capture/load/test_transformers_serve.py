"""The load driver against a server that is not this project's: `transformers serve`, with a tiny model."""

import importlib.util
import os
import subprocess
import sys

import pytest

from nsyspipe.capture.load.health import check_tokens_flow
from nsyspipe.capture.load.own import VOCABULARY
from nsyspipe.capture.load.steady import Load
from nsyspipe.capture.server.discovery import find_server
from tests.refserver.running import process_tree, wait_for

NEEDED = ("torch", "transformers", "accelerate", "fastapi", "uvicorn", "openai")
missing = [name for name in NEEDED if not importlib.util.find_spec(name)]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(missing), reason=f"`transformers serve` needs {', '.join(missing)}"),
]


def write_model(folder):
    import tokenizers
    import torch
    import transformers

    words = {word: index for index, word in enumerate(["unknown", *VOCABULARY.split()])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "unknown"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(words), eos_token_id=None, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def test_it_is_found_loaded_and_measured(tmp_path):
    write_model(model := tmp_path / "model")
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", "0"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=os.environ | offline) as process:

        def found():
            assert process.poll() is None
            server = find_server(process_tree(process.pid))
            return server.url and server

        try:
            server = wait_for(found, 180)
            # This server joins tokens, uncounted, whenever its front end falls behind. No step is given then.
            for _ in range(10):
                with Load(server, context=100) as load:
                    measured = load.measure()
                    load.wait_steps(50)
                if measured.step_ms is not None:
                    break
                assert "several tokens in a chunk and does not count them" in measured.notes[0]
            check_tokens_flow(server)
        finally:
            process.kill()
    assert (server.type.name, server.model, server.model_config["model_type"]) == (None, str(model), "llama")
    assert (measured.context, measured.tokens_per_step, measured.notes) == (100, 1, [])
    assert measured.step_ms > 0
