"""A chat template, run in Jinja's sandbox with the settings that transformers uses."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox

from tunekit.errors import UserError

Message = dict[str, Any]
PROBE = "tunekit7probe"  # text that no template writes by itself


class Abilities(NamedTuple):
    """What a template writes out. It would silently drop the rest."""

    system: bool
    tools: bool
    tool_calls: bool
    text_with_calls: bool
    tool_results: bool
    reasoning: bool


class ChatTemplate:
    """`variables` are the special tokens and the user's settings. The template prints `today` as the date."""

    def __init__(self, source: str, variables: Mapping[str, Any], today: date) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=today.strftime)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error.message} "
                "Give a valid one in tokenizer.chat_template."
            ) from error
        self.names = meta.find_undeclared_variables(environment.parse(source))
        self._variables = {"documents": None, **variables}

    def render(self, messages: Sequence[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the model's reply begins."""
        try:
            return self._template.render(self._variables, messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template can raise whatever its expressions can
            raise UserError(f"the chat template refuses this chat: {error}") from error

    @cached_property
    def abilities(self) -> Abilities:
        def writes(*messages: Message, tool: str | None = None) -> bool:
            tools = [{"type": "function", "function": {"name": tool, "description": "", "parameters": {}}}]
            try:
                return PROBE in self.render(messages, tools if tool else None)
            except UserError:
                return False

        def call(name: str, content: str = "") -> Message:
            calls = [{"type": "function", "id": "123456789", "function": {"name": name, "arguments": {}}}]
            return {"role": "assistant", "content": content, "tool_calls": calls}

        user, reply = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
        return Abilities(
            system=writes({"role": "system", "content": PROBE}, user),
            tools=writes(user, reply, tool=PROBE),
            tool_calls=writes(user, call(PROBE)),
            text_with_calls=writes(user, call("f", PROBE)),
            tool_results=writes(
                user, call("f"), {"role": "tool", "content": PROBE, "tool_call_id": "123456789"}, reply
            ),
            reasoning=writes(user, reply | {"reasoning_content": PROBE}),
        )


def with_tags(source: str, tags: Mapping[Any, tuple[str, str]]) -> str:
    """A template that puts each role's prefix and suffix around its texts, and then behaves as `source` does."""
    table = {role: list(pair) for role, pair in tags.items()}
    return (
        f"{{% set tagged = namespace(messages=[], tags={table!r}) %}}{{% for message in messages %}}"
        "{% set tags = tagged.tags[message.role] if message.role in tagged.tags else none %}"
        "{% set tagged.messages = tagged.messages + [dict(message, content=tags[0] + message.content + tags[1]) "
        "if tags and message.content is string else message] %}"
        "{% endfor %}{% set messages = tagged.messages %}\n"
    ) + source


def with_defaults(source: str, settings: Mapping[str, Any]) -> str:
    """A template that behaves as `source` does with `settings`, for programs that will not pass them."""
    lines = [
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in settings.items()
    ]
    return "".join(lines) + source


def with_defaults_fixed(source: str) -> str:
    """The defaults of `with_defaults`, made to win over what a program passes."""
    return re.sub(r"(?m)^\{% if (\w+) is not defined %\}(\{% set \1 = .*%\})\{% endif %\}$", r"\2", source)


class _GenerationTag(ext.Extension):
    """Accepts `{% generation %}` blocks. Masks do not depend on them."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
