"""torchtune's tokenizers and datasets, by their paths without the leading `torchtune.`."""

from tunekit.compat.torchtune_rule import Rule

_TOKENIZER = Rule(
    "tunekit.data.chat_tokenizer",
    off_only=("prompt_template", "special_tokens_path"),
    remark="chats use the model's own template, and only replies and their stop token are trained",
)
RULES: dict[str, Rule] = {
    **{f"models.{family}.{family}_tokenizer": _TOKENIZER for family in ("llama3", "qwen2", "qwen2_5", "qwen3")},
    "datasets.chat_dataset": Rule(
        "tunekit.data.chat_dataset",
        inert={"conversation_style": "it is recognised"},
        off_only=("filter_fn",),
        remark="an epoch's last step runs even if it is short",
    ),
}
