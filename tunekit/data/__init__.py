"""From files to conversations to token examples to steps."""

from tunekit.data.chat_data import chat_dataset
from tunekit.data.loader import Loader
from tunekit.data.preference_data import preference_dataset
from tunekit.data.split import hold_out
from tunekit.data.text_data import text_dataset
from tunekit.data.token_chunks import token_files
from tunekit.data.tokenizer import chat_tokenizer

__all__ = ["Loader", "chat_dataset", "chat_tokenizer", "hold_out", "preference_dataset", "text_dataset", "token_files"]
