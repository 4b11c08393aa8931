"""New weights for a whole gpt-oss server, over HTTP."""

from safetensors.torch import save_file

from dsv41_moe.adapter.checkpoints import as_gpt_oss
from dsv41_moe.adapter.engine import Weights
from tests import oracle


def _write(folder, config, seed):
    """The experts of the first layer."""
    keys = "num_local_experts", "hidden_size", "intermediate_size"
    tensors = oracle.checkpoint(*(config.get(key, 2880) for key in keys), bias=True, seed=seed)
    named = {name: tensor.contiguous() for name, tensor in as_gpt_oss(Weights(**tensors))}
    folder.mkdir()
    save_file(named, folder / "model.safetensors")
    return str(folder)


def assert_updates_and_goes_back(server, folder, config, headers):
    """On weights A, B and A, a request's log-probabilities change and then come back."""
    greedy = {"temperature": 0, "max_new_tokens": 2, "ignore_eos": True}
    body = {"input_ids": [3, 5, 8], "sampling_params": greedy, "return_logprob": True}
    first, second = (_write(folder / name, config, seed) for seed, name in enumerate("AB"))
    answers = []
    for path in (first, second, first):
        update = {"model_path": path, "load_format": "auto"}
        assert server.request("/update_weights_from_disk", update, **headers)["success"]
        answers.append(server.request("/generate", body)["meta_info"]["output_token_logprobs"])
    assert answers[0] == answers[2] != answers[1]
