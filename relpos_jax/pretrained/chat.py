"""A conversation as the prompt that a chat model was trained on."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from jinja2 import ext, parser, sandbox

from relpos_jax.errors import InputError, first_line
from relpos_jax.pretrained.tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]
"""Messages, each with a `role` and a `content`."""


def render(tokenizer: Tokenizer, prompt: str | Conversation) -> str:
    """Returns the text up to where the model answers. A string is one message of the user's."""
    if tokenizer.chat_template is None:
        raise InputError("This model has no chat template. Leave out chat, to continue a text.")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not all(isinstance(x, Mapping) and "role" in x and "content" in x for x in messages):
        raise InputError(f"A prompt is {prompt!r}; give a text, or dicts with role and content.")
    special = {name: tokenizer.decode([i]) for name, i in tokenizer.special_ids.items()}
    try:
        return _compiled(tokenizer.chat_template).render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None, **special
        )
    except Exception as error:  # A template may fail as any Python expression does.
        raise InputError(f"The model's chat template failed. {first_line(error)}") from None


class _Generation(ext.Extension):
    """Some templates mark the model's own turns with this tag, which matters only in training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    """A template comes with a download, so it runs in a sandbox, as in transformers."""
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(template)
