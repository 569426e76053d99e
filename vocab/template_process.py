"""A program that renders chat templates, one line of JSON in and one out.

A template is a stranger's program. Jinja's sandbox keeps it from the machine, but only a process of its own
can be stopped when it takes too much time or memory. This file imports nothing of ggufkit, to start quickly.
"""

import faulthandler
import json
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@lru_cache(maxsize=4)
def _compiled(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(template)


def _answer(template: str, variables: dict[str, Any], most_characters: int) -> dict[str, str]:
    try:
        text = _compiled(template).render(variables)
    except TemplateSyntaxError as error:
        return {"syntax": f"at line {error.lineno}: {error.message}"[:1000]}
    except MemoryError:
        return {"error": "it needs more memory than a template may have"}
    except Exception as error:  # it can fail in any way
        return {"error": str(error)[:1000]}
    return {"text": text} if len(text) <= most_characters else {"error": "it writes too much text"}


def _serve(seconds: int, most_bytes: int, most_characters: int) -> None:
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # the limit is lower already, or the system has none
            resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    for line in sys.stdin:
        # This watchdog needs no turn from the interpreter, and works on when the parent has been killed.
        faulthandler.dump_traceback_later(seconds, exit=True)
        template, variables = json.loads(line)
        answer = _answer(template, variables, most_characters + len(line))
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.write(json.dumps(answer) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
