"""How alike sentences are, by the ONNX file of all-MiniLM-L6-v2.

pip install ".[onnx,hub]"
python examples/embed.py "A man is eating." "Someone has a meal." "The sky is blue."
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import vktrace
import vktrace.numpy as jnp

SENTENCES = ["A man is eating food.", "Someone has a meal.", "The kernel was compiled twice."]


def find(model: str, name: str) -> str:
    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


@vktrace.jit
def embed(model, tokens, mask):
    """One unit vector for each sentence: the mean of its tokens' vectors."""
    vectors = model(input_ids=tokens, attention_mask=mask, token_type_ids=jnp.zeros_like(tokens))
    totals = (vectors * mask[..., None]).sum(1)
    return totals / jnp.linalg.norm(totals, axis=1, keepdims=True)


def similarities(source: str, sentences: list[str]) -> np.ndarray:
    model = vktrace.onnx.load(find(source, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_str(Path(find(source, "tokenizer.json")).read_text(encoding="utf-8-sig"))
    # Each new shape is compiled, so pad to a few lengths. The model was trained on up to 256 tokens.
    tokenizer.enable_padding(pad_to_multiple_of=16)
    tokenizer.enable_truncation(256)
    encoded = tokenizer.encode_batch(sentences)
    vectors = embed(model, np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded]))
    return np.asarray(vectors @ vectors.T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="a name on the hub, or a folder")
    options = parser.parse_args()
    try:
        table = similarities(options.model, options.sentences)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot use the model {options.model}: {error}") from None
    for row, sentence in zip(table, options.sentences, strict=True):
        print(*(f"{cosine:5.2f}" for cosine in row), "", sentence)


if __name__ == "__main__":
    main()
