"""Meta's tokenizer.model files: SentencePiece against its library, and a rank file with nothing beside it."""

import json
import random
import shutil
from pathlib import Path

import pytest
import sentencepiece
from chats import reference
from helpers import chat, write_rows
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from vocabularies import HARD, LLAMA2, STORIES, saved, write_ranks, write_sentencepiece

from tunekit.data import chat_dataset, chat_tokenizer
from tunekit.errors import UserError

pytestmark = pytest.mark.quick


def write_meta_ranks(model_of):
    write_ranks(Path(shutil.copytree(model_of("llama3"), "whole")))
    return Path(shutil.copytree("whole/original", "meta"), "tokenizer.model")


@pytest.mark.parametrize(("size", "options"), [(500, LLAMA2), (120, {})], ids=["llama2", "defaults"])
def test_sentencepiece_ids_are_the_librarys(size, options):
    library, rng = write_sentencepiece("model", size, options), random.Random(0)
    parts = [
        *" ".join(STORIES[100:110]).split(),
        *[" ", " ", "  ", "     ", "\n", "\t", "2024", "é", "日本", "👩"] * 40,
    ]
    texts = [HARD, "", " ", *STORIES[100:150], *("".join(rng.choices(parts, k=12)) for _ in range(500))]
    tokenizer = chat_tokenizer("model")
    assert [tokenizer.encode(text) for text in texts] == library.encode(texts, add_bos=True, add_eos=True)
    assert saved(tokenizer)(texts).input_ids == library.encode(texts, add_bos=True)
    if options:
        assert [tokenizer.decode(ids) for ids in library.encode(texts)] == texts


def test_runs_of_spaces_that_tie_merge_as_in_the_library():
    write_sentencepiece("model")
    path = Path("model/tokenizer.model")
    proto = ModelProto.FromString(path.read_bytes())
    others = [each for each in proto.pieces if each.piece.strip("▁")]
    runs = [
        ModelProto.SentencePiece(piece="▁" * width, score=-1e9) for width in (2, 4, 8, 16, 3, 5, 6, 7, 1, *range(9, 16))
    ]
    del proto.pieces[:]
    proto.pieces.extend([*others, *runs])
    path.write_bytes(proto.SerializeToString())
    texts, tokenizer = (
        [f"a{' ' * width}{end}" for width in range(70) for end in ("the", "\n", "")],
        chat_tokenizer("model"),
    )
    library = sentencepiece.SentencePieceProcessor(model_file=str(path))
    assert [tokenizer.encode(text) for text in texts] == library.encode(texts, add_bos=True, add_eos=True)


def test_llama_2_without_a_template_gets_metas_format():
    library, row = write_sentencepiece("model"), chat("One day", "a cat", "and", "日本", system="Be kind")
    exchanges = ["[INST] <<SYS>>\nBe kind\n<</SYS>>\n\nOne day [/INST] a cat ", "[INST] and [/INST] 日本 "]
    tokenizer = chat_tokenizer(path="model/tokenizer.model")
    [sequence] = chat_dataset(tokenizer, data_files=write_rows([row]))[0].sequences
    first, second = library.encode(exchanges, add_bos=True, add_eos=True)
    assert sequence.tokens.tolist() == first + second
    replies = library.encode(["a cat ", "日本 "], add_eos=True)
    assert sequence.tokens[sequence.mask].tolist() == replies[0] + replies[1]
    messages = [{"role": "system", "content": "Be kind"}, *row["messages"]]
    assert saved(tokenizer).apply_chat_template(messages).input_ids == first + second


def test_a_rank_file_alone_has_llama_3s_special_tokens_and_format(model_of):
    tokenizer, words = chat_tokenizer(path=write_meta_ranks(model_of)), reference(model_of("llama3")).encode
    size = len(Path("meta/tokenizer.model").read_text().splitlines())
    begin, end, header, header_end, eom, eot = (size + offset for offset in (0, 1, 6, 7, 8, 9))

    def turn(role, text):
        return [header, *words(role)[1:], header_end, *words(f"\n\n{text}")[1:], eot]

    row = chat("Turn it on ", "Done")
    [sequence] = chat_dataset(tokenizer, data_files=write_rows([row]))[0].sequences
    assert sequence.tokens.tolist() == [begin, *turn("user", "Turn it on"), *turn("assistant", "Done")]
    assert sequence.tokens[sequence.mask].tolist() == [*words("Done")[1:], eot]
    assert (tokenizer.stop_ids, tokenizer.vocabulary.size) == ([end, eom, eot], size + 256)
    assert saved(tokenizer).apply_chat_template(row["messages"]).input_ids == sequence.tokens.tolist()


def test_a_rank_file_in_a_subfolder_of_original_finds_its_model(model_of):
    write_meta_ranks(model_of)
    shutil.copytree("meta", "whole/original/mp8")
    assert chat_tokenizer(path="whole/original/mp8/tokenizer.model").folder == Path("whole")


@pytest.mark.parametrize("file", ["meta/tokenizer.model", "whole/tokenizer.json"])
def test_special_tokens_are_renamed_and_added(file, model_of):
    write_meta_ranks(model_of)
    size = chat_tokenizer(path=file).vocabulary.size
    tokens = [{"id": size - 2, "content": "<|plan|>"}, {"id": size + 3, "content": "<|act|>"}]
    Path("special.json").write_text(json.dumps({"added_tokens": tokens}))
    tokenizer = chat_tokenizer(path=file, special_tokens_path="special.json")
    expected = [tokenizer.bos_id, size - 2, size + 3]
    assert tokenizer.encode("<|plan|><|act|>", add_eos=False) == expected
    loaded = saved(tokenizer)
    assert (loaded("<|plan|><|act|>").input_ids, len(loaded)) == (expected, size + 4)

    for content, cause in [({"added_tokens": [{"id": 7, "content": "<|x|>"}]}, "id 7"), ({"<|x|>": 7}, "added_tokens")]:
        Path("special.json").write_text(json.dumps(content))
        with pytest.raises(UserError, match=rf"special\.json.*{cause}"):
            chat_tokenizer(path=file, special_tokens_path="special.json")


@pytest.mark.parametrize("length", [0, 14, 1000])
def test_a_sentencepiece_file_that_is_cut_short_is_named(length):
    write_sentencepiece("model")
    path = Path("model/tokenizer.model")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=r"tokenizer\.model.*Download it again"):
        chat_tokenizer("model")
