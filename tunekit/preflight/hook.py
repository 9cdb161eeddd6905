"""The pre-flight check as part of a run."""

from collections.abc import Sequence

from tunekit.batch import Example
from tunekit.data.examples import as_examples
from tunekit.data.tokenizer import ChatTokenizer
from tunekit.preflight.display import show_summary, show_warnings
from tunekit.preflight.report import examine
from tunekit.training import Hook, Trainer


class Preflight(Hook):
    """Prints the short form of `tunekit check`, which takes the tokenizer and the validation set from this hook."""

    def __init__(self, tokenizer: ChatTokenizer, validation: Sequence[Example] = ()) -> None:
        self.tokenizer, self.validation = tokenizer, as_examples(validation)

    def check(self, trainer: Trainer) -> None:
        report = examine(trainer, self.tokenizer, self.validation, download=True)
        show_summary(report)
        show_warnings(report)
