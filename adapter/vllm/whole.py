"""A whole model in vLLM, in this process, for timing its steps.

None of vLLM's layers is imported here: some read variables that its configuration has yet to set.
"""

from collections.abc import Sequence
from typing import NoReturn

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

from dsv41_moe.adapter.engine import Batching
from dsv41_moe.adapter.settings import enabled
from dsv41_moe.adapter.status import RankReport, decode_reports
from dsv41_moe.adapter.vllm.target import QUESTION
from dsv41_moe.kernels.refusal import Refusal

_EXTENSION = "--worker-extension-cls=dsv41_moe.adapter.vllm.timed.Extension"


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(
            f"vLLM does not take --engine-args: {message:.300}",
            "flags of its engine, and not of its web server",
            "correct them",
        )


class Whole:
    def __init__(self, flags: Sequence[str], batching: Batching) -> None:
        parsed = EngineArgs.add_cli_args(_Parser()).parse_args([*flags, _EXTENSION])
        arguments = EngineArgs.from_cli_args(parsed)
        for name, least in (
            ("max_num_seqs", batching.requests),
            ("max_model_len", batching.request_tokens),
        ):
            if 0 < (found := getattr(arguments, name)) < least:
                raise Refusal(
                    f"--{name.replace('_', '-')} is {found}",
                    f"at least {least}, for the batches that are timed",
                    "leave it out of --engine-args",
                )
        self._engine = LLM.from_engine_args(arguments)
        self.vocabulary: int = self._engine.model_config.get_vocab_size()

    def complete(self, prompts: Sequence[list[int]], count: int) -> None:
        sampling = [
            SamplingParams(max_tokens=count, ignore_eos=True, detokenize=False, seed=prompt[0])
            for prompt in prompts
        ]
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        self._engine.generate(requests, sampling, use_tqdm=False)

    def kernels(self) -> list[str]:
        names: list[str] = self._engine.collective_rpc("dsv41_moe_kernels")[0]
        return names

    def reports(self) -> list[RankReport]:
        return decode_reports(*self._engine.collective_rpc(QUESTION)) if enabled() else []

    def loads(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        self._engine.collective_rpc("dsv41_moe_start_counting")
        self.complete(prompts, 1)
        counts: list[list[int]] = self._engine.collective_rpc("dsv41_moe_counts")[0]
        return counts
