"""Two whole engines in one process, one of which is reloaded from disk."""

import shutil

from safetensors.torch import load_file, save_file
from vllm import LLM, SamplingParams

from dsv41_moe.adapter.demo import tiny
from dsv41_moe.adapter.status import decode_reports
from dsv41_moe.adapter.vllm.driver import engine_arguments
from dsv41_moe.adapter.vllm.target import QUESTION
from tests.adapter.vllm.small_model import refusal_of


def _edited(source, folder, edit):
    (file,) = shutil.copytree(source, folder).glob("*.safetensors")
    save_file({name: edit(name, each.clone()) for name, each in load_file(file).items()}, file)
    return folder


def side_by_side(folder):
    (a := folder / "a").mkdir(parents=True)
    model = tiny.write_tiny(a)
    b = _edited(a, folder / "b", lambda name, each: each.roll(int(".experts." in name), 0))
    nan = _edited(
        a, folder / "nan", lambda name, each: each.fill_(255) if "scales" in name else each
    )
    count = len(model.expected_tokens)
    arguments = engine_arguments(len(model.prompt) + count, gpu=False, graphs=False)
    first, second = (LLM(str(each), enable_prefix_caching=False, **arguments) for each in (a, b))

    def answer(engine):
        greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        (result,) = engine.generate({"prompt_token_ids": model.prompt}, greedy, use_tqdm=False)
        return list(result.outputs[0].token_ids)

    def reloaded(path):
        first.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})
        return answer(first)

    reports = [decode_reports(*each.collective_rpc(QUESTION))[0] for each in (first, second)]
    return {
        "expected": model.expected_tokens,
        "models": [len(report.models) for report in reports],
        "a b a": [answer(first), reloaded(b), reloaded(a)],
        "refusals": [refusal_of(reloaded, nan), refusal_of(answer, first)],
        "second": answer(second),
    }
