"""Measures what quantising costs the model of examples/chat.py, as its perplexity on a text.

python benchmarks/perplexity.py TEXT_FILE [--tokens 4096] [--window 1024] [--model NAME]
"""

import argparse
import functools
import runpy
import types
from pathlib import Path

import numpy as np

import vktrace
import vktrace.numpy as jnp

chat = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "chat.py")))


@functools.partial(vktrace.jit, static_argnames="config")
def surprise(config, weights, tokens):
    """The mean negative log-likelihood of every token but the first."""
    logits, _ = chat.forward(config, weights, chat.empty_cache(config, len(tokens)), tokens, 0, slice(-1))
    return -jnp.take_along_axis(vktrace.nn.log_softmax(logits), tokens[1:, None], axis=1).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=4096, help="how much of the text to use")
    parser.add_argument(
        "--window", type=int, default=1024, help="the length of the pieces that are scored apart"
    )
    parser.add_argument("--model", default=chat.MODEL)
    options = parser.parse_args()

    folder = chat.find_model(options.model)
    config, tokenizer = chat.read_config(folder), chat.Vocabulary(folder).tokenizer
    tokens = tokenizer.encode(options.text.read_text(encoding="utf-8"), add_special_tokens=False).ids[
        : options.tokens
    ]
    if not 2 <= options.window <= len(tokens):
        parser.error(f"the window must have from 2 to {len(tokens)} tokens")
    windows = np.array(tokens[: len(tokens) // options.window * options.window], np.int32).reshape(
        -1, options.window
    )

    print(f"{len(windows)} windows of {options.window} tokens on {jnp.zeros(1).device.name}\n")
    print("| weights | MiB | perplexity |\n|---|---:|---:|")
    for name, bits in {"as published": None, "int8": 8, "int4": 4}.items():
        weights = chat.load_weights(folder, bits)
        size = sum(leaf.nbytes for leaf in vktrace.tree.leaves(weights))
        mean = np.mean([float(surprise(config, weights, window)) for window in windows])
        print(f"| {name} | {size / 2**20:.0f} | {np.exp(mean):.2f} |", flush=True)


if __name__ == "__main__":
    main()
