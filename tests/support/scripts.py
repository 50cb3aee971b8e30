"""Telling a scripted server what its model says."""

import json
from contextlib import contextmanager

from tokenizers import Tokenizer

from support.checkpoints import TINY_QWEN3, edit_json, save_tokenizer
from support.servers import SERVE_SCRIPTED, running_server


def weightless_model(folder, **changes):
    edit_json(folder / "config.json", **TINY_QWEN3 | changes)
    save_tokenizer(folder)
    return folder


@contextmanager
def scripted_server(folder, *flags, **options):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def say(text, seconds_per_step=0, siblings=(), **more):
        """`siblings` gives each of a request's `n` choices its own text."""
        tokens = [tokenizer.encode(each).ids if isinstance(each, str) else each for each in siblings or [text]]
        (folder / "script.new").write_text(json.dumps({"tokens": tokens, "seconds_per_step": seconds_per_step, **more}))
        (folder / "script.new").replace(folder / "script.json")

    say("")
    with running_server(folder, "--load-format", "dummy", *flags, command=SERVE_SCRIPTED, **options) as server:
        server.say = say
        yield server
