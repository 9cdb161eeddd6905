"""Text to token ids, from tokenizer.json, from vocab.json with merges.txt, or from Llama 3's rank file."""

import base64
import json
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tunekit.errors import UserError
from tunekit.text import read_text

# How both families split text into words. Llama 3 keeps up to three digits together and Qwen one.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_WORDS, QWEN_WORDS = _WORDS % "{1,3}", _WORDS % ""


class Encoded(NamedTuple):
    ids: list[int]
    token_at: Callable[[int], int]  # the index of the first token that holds a character of the text


class Vocabulary:
    """A tokenizers pipeline. It adds no special tokens, since a chat template writes its own."""

    def __init__(self, tokenizer: Any) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.definition: str = tokenizer.to_str()  # as in tokenizer.json
        self.size: int = max(tokenizer.get_vocab().values()) + 1
        added = tokenizer.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        probe = tokenizer.encode("a")
        self.opening: list[int] = probe.ids[: probe.special_tokens_mask.index(0)]  # what starts a plain text
        tokenizer.post_processor = processors.Sequence([])  # one may trim the offsets of tokens that hold spaces
        self._tokenizer = tokenizer

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return [Encoded(each.ids, partial(_token_at, each)) for each in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def id_of(self, token: str) -> int | None:
        index: int | None = self._tokenizer.token_to_id(token)
        return index


class RankVocabulary(Vocabulary):
    """Encodes with tiktoken. The equal tokenizers pipeline is what a saved model carries."""

    def __init__(self, ranks: dict[bytes, int], tokenizer: Any) -> None:
        import tiktoken

        super().__init__(tokenizer)
        added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
        self._encoding = tiktoken.Encoding("llama3", pat_str=LLAMA_WORDS, mergeable_ranks=ranks, special_tokens=added)

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        return [self._encode(text) for text in texts]

    def _encode(self, text: str) -> Encoded:
        ids = self._encoding.encode(text, allowed_special="all")
        ends = list(accumulate(map(len, self._encoding.decode_tokens_bytes(ids))))
        return Encoded(ids, lambda character: bisect_right(ends, len(text[:character].encode())))


def load_vocabulary(path: Path, merges: Path | None, folder: Path, config: Mapping[str, Any]) -> Vocabulary:
    """Load the file at `path`. `folder` and `config`, its tokenizer_config.json, supply what the file lacks."""
    if path.suffix != ".json":
        ranks = _read_ranks(path)
        return RankVocabulary(ranks, _completed(_bpe_of(ranks), folder, config, llama=True))
    if merges is None and path.name != "vocab.json":
        return Vocabulary(_parsed(path, lambda: Tokenizer.from_str(read_text(path))))
    merges = merges or path.with_name("merges.txt")
    lines = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version")]
    pairs = [line.partition(" ")[::2] for line in lines]
    bpe = _parsed(path, lambda: models.BPE(json.loads(read_text(path)), pairs))
    return Vocabulary(_completed(bpe, folder, config, llama=False))


def _completed(bpe: Any, folder: Path, config: Mapping[str, Any], *, llama: bool) -> Any:
    """A pipeline around a bare BPE. Only tokenizer.json states the rules, so without it the family's are used."""
    if (full := folder / "tokenizer.json").is_file():
        tokenizer = _parsed(full, lambda: Tokenizer.from_str(read_text(full)))
        tokenizer.model = bpe
        return tokenizer
    tokenizer = Tokenizer(bpe)
    tokenizer.decoder = decoders.ByteLevel()
    if str(config.get("tokenizer_class")).startswith("GPT2"):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        words = pre_tokenizers.Split(Regex(LLAMA_WORDS if llama else QWEN_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
        if not llama:
            tokenizer.normalizer = normalizers.NFC()
    added = {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
    if not added:
        raise UserError(
            f"The special tokens are unknown: {folder} has neither tokenizer.json nor a tokenizer_config.json "
            "that lists them. Download those files of the model too."
        )
    for index, token in sorted(added.items()):
        tokenizer.add_tokens([AddedToken(token["content"], special=token.get("special", True), normalized=False)])
        if tokenizer.token_to_id(token["content"]) != index:
            raise UserError(f"{folder / 'tokenizer_config.json'} belongs to another vocabulary. Use one model's files.")
    if llama:
        first = (added[min(added)]["content"], min(added))
        tokenizer.post_processor = processors.TemplateProcessing(f"{first[0]} $A", special_tokens=[first])
    return tokenizer


def _read_ranks(path: Path) -> dict[bytes, int]:
    try:
        return {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().splitlines())}
    except ValueError as error:
        raise UserError(
            f"{path} is not a tiktoken rank file. For Llama 2, use the model's tokenizer.json instead."
        ) from error


def _bpe_of(ranks: dict[bytes, int]) -> Any:
    """tiktoken merges the neighbours whose join ranks lowest, so every split of a token is a merge of that rank."""
    shown = sorted(pre_tokenizers.ByteLevel.alphabet())  # printable bytes stand for themselves; the rest follow
    hidden = [byte for byte in range(256) if chr(byte) not in shown]
    table = dict(zip(hidden, shown[-len(hidden) :], strict=True))
    vocab = {token.decode("latin-1").translate(table): rank for token, rank in ranks.items()}
    merges = [
        (word[:cut], word[cut:])
        for word in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(word))
        if word[:cut] in vocab and word[cut:] in vocab
    ]
    return models.BPE(vocab, merges, ignore_merges=True)


def _parsed(path: Path, parse: Callable[[], Any]) -> Any:
    try:
        return parse()
    except UserError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"{path} is not a valid tokenizer file ({error}). Download it again.") from error


def _token_at(encoding: Any, character: int) -> int:
    # A character that normalisation folds into the one before it belongs to no token.
    found = (encoding.char_to_token(each) for each in range(character, -1, -1))
    return next((index for index in found if index is not None), 0)
