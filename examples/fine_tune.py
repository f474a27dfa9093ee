"""Fine-tune the pretrained all-MiniLM-L6-v2 with a new head: frozen first, and then unfrozen.

It learns how pleasant a word is, from the ratings that people gave for VADER (Hutto and Gilbert, 2014).

pip install ".[examples,hub,onnx]"
python examples/fine_tune.py
"""

import argparse
from importlib import resources
from pathlib import Path

import numpy as np
from embed import find
from tokenizers import Tokenizer

import vktrace
from vktrace import layers, optim
from vktrace.stages import AppliedLoss, FeatureSet, MergeNode, ModelGraph, ModelNode, Sampler

BATCH = 32
# A word of one token, between the marks of the start and the end. That keeps a software driver quick enough.
TOKENS = 3


class MeanOfTokens(MergeNode):
    def merge(self, values):
        vectors, mask = values
        return (vectors * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)


def same_sign(predictions, ratings):
    return (predictions > 0) == (ratings > 0)


def load_words(source, count):
    lexicon = resources.files("vaderSentiment").joinpath("vader_lexicon.txt").read_text(encoding="utf-8")
    ratings = {word: float(mean) for word, mean, *_ in (line.split("\t") for line in lexicon.splitlines())}
    tokenizer = Tokenizer.from_str(Path(find(source, "tokenizer.json")).read_text(encoding="utf-8-sig"))
    tokenizer.enable_padding(length=TOKENS)
    short = [word for word in ratings if word.isalpha() and len(tokenizer.encode(word)) == TOKENS]
    words = np.random.default_rng(0).permutation(short)[:count].tolist()
    encoded = tokenizer.encode_batch(words)
    features = {
        "ids": [x.ids for x in encoded],
        "mask": [x.attention_mask for x in encoded],
        "types": [x.type_ids for x in encoded],
    }
    data = FeatureSet("words", features, {"rating": [ratings[word] for word in words]}, ids=words)
    # "Admire" in training would give "admired" away in the test.
    return data.split(train=0.75, test=0.25, groups=[word[:4] for word in words])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="a name on the hub, or a folder")
    parser.add_argument("--words", type=int, help="by default 1024, or 128 without a GPU")
    parser.add_argument("--epochs", type=int, default=2, help="for each of the two phases")
    options = parser.parse_args()
    count = options.words or (1024 if vktrace.default_backend() == "gpu" else 128)
    try:
        data = load_words(options.model, count)
        model = vktrace.onnx.load(find(options.model, "onnx/model.onnx"))
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot use the model {options.model}: {error}") from None

    inputs = data.select({"input_ids": "ids", "attention_mask": "mask", "token_type_ids": "types"})
    graph = ModelGraph(
        [
            data,
            ModelNode("MiniLM", model, inputs, frozen=True),
            MeanOfTokens("mean", ["MiniLM", data.select("mask")]),
            # The head starts from nothing, so it gets a higher rate than the encoder will.
            ModelNode("head", layers.Dense(), "mean", optimizer=optim.adam(1e-2)),
            AppliedLoss("error", optim.squared_error, "head"),
            Sampler("training", data, BATCH, split="train", drop_last=True),
        ],
        optimizer=optim.adamw(1e-4),
    )
    test = data.batch("test")

    def train(title):
        graph.fit("training", options.epochs)
        predictions, ratings = graph.predict("head", test, batch_size=BATCH), test.targets["rating"]
        error = np.mean((predictions - ratings) ** 2)
        print(
            f"{title}: {same_sign(predictions, ratings).mean():.1%} right in sign, squared error {error:.3f}"
        )
        return predictions

    train("Encoder frozen")
    graph.unfreeze("MiniLM")
    ranked = test.sample_ids[np.argsort(train("Encoder unfrozen"))]
    print("Of the unseen words, the least pleasant are", ", ".join(ranked[:4]))
    print("and the most pleasant", ", ".join(ranked[:-5:-1]))


if __name__ == "__main__":
    main()
