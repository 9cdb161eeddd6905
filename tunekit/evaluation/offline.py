"""Spares a machine without a network the retries of `datasets`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@contextmanager
def offline_unless_the_hub_answers() -> Iterator[None]:
    """`datasets` retries for half a minute before it turns to its cache, and a config may list eleven tasks."""
    from datasets import config
    from huggingface_hub import constants

    before = config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    if not any(before) and not _answers(constants.ENDPOINT):
        config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before


@cache
def _answers(endpoint: str) -> bool:
    from huggingface_hub import get_session

    try:
        get_session().head(endpoint, timeout=15)
    except Exception:  # the errors are those of the hub's HTTP client, which changes between versions
        return False
    return True
