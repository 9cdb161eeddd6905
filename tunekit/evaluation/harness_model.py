"""tunekit's model as lm-evaluation-harness calls it. Import this only when needed, since that is an extra.

To the harness each process is the only one. All put the same requests to the runner, which shares them out.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor

from tunekit import world
from tunekit.batch import Batch, Example
from tunekit.data.chats.template import PROBE
from tunekit.data.tokens.tokenizer import ChatTokenizer
from tunekit.errors import UserError
from tunekit.evaluation.scoring import continuation, scored
from tunekit.generation.sampling import Sampling
from tunekit.losses import Objective
from tunekit.modules.head import target_log_probs
from tunekit.parallel.runner import Runner
from tunekit.terminal import note

_TOGETHER = 16  # requests with one context, which stay in one micro-batch
_UNDERSTOOD = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}


class _WithMisses(Objective):
    """Beside a target's log-probability, whether greedy decoding would pick another token."""

    def score(self, logits: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([target_log_probs(logits, targets), (logits.argmax(-1) != targets).float()], 1)

    def loss(self, scores: Tensor, batch: Batch) -> Tensor:
        return -scores[:, 0].sum()


class HarnessModel(TemplateLM):
    """Tokenises as the harness's own Hugging Face model does."""

    runner: Runner
    tokenizer_name = "tunekit"  # names a cache of prompts, which is not used

    def __init__(self, tokenizer: ChatTokenizer, limit: int, seed: int) -> None:
        super().__init__()
        self._tokenizer, self._vocabulary, self._limit = tokenizer, tokenizer.vocabulary, limit
        self._special, self._seed = set(self._vocabulary.special.values()), seed

    @property
    def eot_token_id(self) -> int:
        if not self._tokenizer.own_stop_ids:
            raise UserError("lm-eval needs an end-of-text token, and the tokenizer has none. Set its eos_token.")
        return self._tokenizer.own_stop_ids[0]

    @property
    def prefix_token_id(self) -> int:
        first = self._vocabulary.id_of(self._tokenizer.named.get("bos_token", ""))
        return self.eot_token_id if first is None else first

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        ids, opening = self._vocabulary.encode([string])[0].ids, self._vocabulary.opening
        return ids if add_special_tokens is False or ids[: len(opening)] == opening else [*opening, *ids]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if add_generation_prompt:
            return self._tokenizer.template.render(chat_history, prompt=True)
        *earlier, last = chat_history  # a reply that the model is to go on with
        marked = self._tokenizer.template.render([*earlier, last | {"content": last["content"] + PROBE}])
        return marked.rpartition(PROBE)[0]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return list(super().loglikelihood(requests, disable_tqdm))

    def _loglikelihood_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        if (longest := max(len(targets) for _, _, targets in requests)) > self._limit:
            raise UserError(
                f"An lm-eval task scores {longest:,} tokens, and the model takes {self._limit:,}. Remove it."
            )
        # In sorted order, few-shot prompts that start alike meet too.
        order = sorted(range(len(requests)), key=lambda number: requests[number][1])

        def examples() -> Iterator[Example]:
            for context, numbers in groupby(order, lambda number: requests[number][1]):
                while some := list(islice(numbers, _TOGETHER)):
                    start = context or [self.prefix_token_id]  # it may have been all white space
                    yield Example([continuation(start, requests[number][2], self._limit) for number in some])

        sums = (pair for _, pairs in scored(self.runner, examples(), _WithMisses()) for pair in pairs.tolist())
        found = {number: (score, not misses) for number, (score, misses) in zip(order, sums, strict=True)}
        return [found[number] for number in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows() -> Iterator[Example]:
            for number, request in enumerate(requests):
                cut = get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self._limit, 1)
                for context, targets in map(make_disjoint_window, cut):
                    yield Example([continuation(context, targets, self._limit)], {"request": number})

        totals = [0.0] * len(requests)
        for window, sums in scored(self.runner, windows()):
            totals[window.row["request"]] += float(sums[0])
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(number)
        replies: dict[int, str] = {}
        for options, numbers in alike.items():
            numbers.sort(key=lambda number: len(requests[number].args[0]))  # so that a batch's cache has few gaps
            texts = self._generate([requests[n].args[0] for n in numbers], normalize_gen_kwargs(json.loads(options)))
            replies |= zip(numbers, texts, strict=True)
        return [replies[number] for number in range(len(requests))]

    def _generate(self, texts: Sequence[str], options: dict[str, Any]) -> list[str]:
        runner, sampling, until = self.runner, _sampling(options, self._seed), list(filter(None, options["until"]))
        if (room := self._limit - sampling.max_new_tokens) < 1:
            raise UserError(
                f"An lm-eval task generates up to {sampling.max_new_tokens:,} tokens, and the model takes only "
                f"{self._limit:,}. Lower max_gen_toks in a copy of the task's file."
            )
        # The parts of a split model work together, and sampled replies must not depend on the number of processes.
        count = 1 if runner.mesh.split or sampling.temperature else world.size()
        prompts = [
            self.tok_encode(text)[-room:] or [self.prefix_token_id] for text in texts[world.rank() % count :: count]
        ]
        replies = runner.generate(prompts, sampling, self._tokenizer, enough=lambda ids: self._holds(ids, until))
        parts = world.gathered([self._text(reply.tokens) for reply in replies])
        return [postprocess_generated_text(parts[n % count][n // count], until, None) for n in range(len(texts))]

    def _holds(self, ids: Sequence[int], stops: Sequence[str]) -> bool:
        return any(map(self._text(ids).__contains__, stops))

    def _text(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode([each for each in ids if each not in self._special])


def _sampling(options: dict[str, Any], seed: int) -> Sampling:
    if others := options.keys() - _UNDERSTOOD:
        note(f"An lm-eval task sets {', '.join(sorted(others))}, which tunekit's generation does without.")
    if not (temperature := options.get("temperature", 1.0) * options["do_sample"]):
        return Sampling(max_new_tokens=options["max_gen_toks"])
    return Sampling(
        max_new_tokens=options["max_gen_toks"],
        temperature=temperature,
        top_k=options.get("top_k") or None,
        top_p=options.get("top_p"),
        seed=seed,
    )
