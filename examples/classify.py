"""Say what is in an image, with ResNet-50. Needs `pip install ".[hub]"`."""

import argparse
import json
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
from PIL import Image, ImageOps

import vktrace
import vktrace.numpy as jnp
from vktrace import lax, nn

MODEL = "microsoft/resnet-50"
SIZE, RESIZED = 224, 256
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def read_image(path):
    """The middle of the image as `[224, 224, 3]`, prepared as the model's training images were."""
    with Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened).convert("RGB")
    width, height = (RESIZED * side // min(image.size) for side in image.size)
    left, top = (width - SIZE) // 2, (height - SIZE) // 2
    image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + SIZE, top + SIZE))
    return (np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION


def load_weights(folder):
    def place(name, array):
        # Convolutions are fastest with channels last.
        return vktrace.device_put(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array)

    return vktrace.io.load_checkpoint(folder, dtype=np.float32, transform=place)


def convolve(weights, name, x, stride=1):
    """A convolution and its batch norm."""
    filters = weights[f"{name}.convolution.weight"]
    padding = [(len(filters) // 2,) * 2] * 2
    x = lax.conv_general_dilated(
        x, filters, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    mean, variance, scale, bias = (
        weights[f"{name}.normalization.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
    )
    return (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + bias


def bottleneck(weights, name, x, stride):
    y = nn.relu(convolve(weights, f"{name}.layer.0", x))
    y = nn.relu(convolve(weights, f"{name}.layer.1", y, stride))
    if f"{name}.shortcut.convolution.weight" in weights:
        x = convolve(weights, f"{name}.shortcut", x, stride)
    return nn.relu(x + convolve(weights, f"{name}.layer.2", y))


@vktrace.jit(static_argnames="depths")
def resnet(weights, images, depths):
    x = nn.relu(convolve(weights, "resnet.embedder.embedder", images, stride=2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for stage, depth in enumerate(depths):
        for layer in range(depth):
            stride = 2 if stage and not layer else 1
            x = bottleneck(weights, f"resnet.encoder.stages.{stage}.layers.{layer}", x, stride)
    return x.mean(axis=(1, 2)) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]


def read_config(folder):
    config = json.loads((folder / "config.json").read_bytes())
    needed = {"model_type": "resnet", "layer_type": "bottleneck", "hidden_act": "relu"}
    if any(config.get(key) != value for key, value in needed.items()) or any(
        config.get(f"downsample_in_{place}") for place in ("first_stage", "bottleneck")
    ):
        raise ValueError(f"The model in {folder} is not a ResNet with the same blocks as {MODEL}.")
    return config


def find_model(name):
    if Path(name).is_dir():
        return Path(name)
    return Path(
        huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*"])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="a JPEG, a PNG or any other file that Pillow reads")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the Hugging Face hub")
    options = parser.parse_args()

    image, folder = read_image(options.image), find_model(options.model)
    config = read_config(folder)
    (logits,) = resnet(load_weights(folder), image[None], tuple(config["depths"]))
    probabilities = np.asarray(nn.softmax(logits))
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {config['id2label'][str(index)]}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, vktrace.VktraceError) as error:
        sys.exit(f"error: {error}")
