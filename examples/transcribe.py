"""Speech to text, by Whisper from `transformers` through `vktrace.torch`.

pip install ".[torch]" transformers scipy
python examples/transcribe.py speech.wav
"""

import argparse
import math
import os
import struct
import sys
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly

import vktrace
import vktrace.numpy as jnp

# Otherwise `transformers` may take this checkout's `kernels` folder for an optional package of that name.
os.environ.setdefault("USE_HUB_KERNELS", "0")
sys.modules.setdefault("kernels", None)

from transformers import WhisperForConditionalGeneration, WhisperProcessor  # noqa: E402

RATE, WINDOW_SECONDS = 16_000, 30
# Whisper makes up words for silence. This is a thousandth of full scale.
SILENCE = 1e-3


def read_wav(path: str) -> np.ndarray:
    """One channel at Whisper's rate, from -1 to 1."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", wavfile.WavFileWarning)  # Editors add chunks of their own.
        rate, samples = wavfile.read(path)
    if samples.dtype == np.uint8:
        samples = (samples - 128.0) / 128
    elif samples.dtype.kind == "i":  # 24 bits arrive in the upper part of 32.
        samples = samples / -float(np.iinfo(samples.dtype).min)
    if rate <= 0 or not np.isfinite(samples).all():
        raise ValueError("its rate is 0, or its samples are not finite")
    mono = samples.mean(1) if samples.ndim > 1 else samples
    common = math.gcd(rate, RATE)
    return resample_poly(mono, RATE // common, rate // common).astype(np.float32)


def windows(samples: np.ndarray) -> Iterator[np.ndarray]:
    """Parts of at most 30 s. Each ends at the quietest moment of its last third, to spare words."""
    longest, frame = WINDOW_SECONDS * RATE, RATE // 5
    while len(samples) > longest:
        start = longest * 2 // 3
        loudness = np.square(samples[start:longest]).reshape(-1, frame).sum(1)
        end = start + int(loudness.argmin()) * frame + frame // 2
        yield samples[:end]
        samples = samples[end:]
    yield samples


class Decoder(torch.nn.Module):
    """One step of Whisper's decoder, with a cache of a fixed size, so that one program serves every step."""

    def __init__(self, whisper: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.decoder, self.head = whisper.model.decoder, whisper.proj_out

    def forward(self, token, position, cache, audio):
        decoder, next_cache = self.decoder, []
        x = (decoder.embed_tokens(token) + decoder.embed_positions.weight[position])[None]
        seen = torch.arange(cache[0][0].shape[2])[None] <= position
        for layer, own, heard in zip(decoder.layers, cache, audio, strict=True):
            normal = layer.self_attn_layer_norm(x)
            fresh = keys_and_values(layer.self_attn, normal)
            next_cache.append([old.index_copy(2, position, new) for old, new in zip(own, fresh, strict=True)])
            x = x + attend(layer.self_attn, normal, *next_cache[-1], seen)
            x = x + attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), *heard)
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.head(decoder.layer_norm(x))[0, 0], next_cache


class Encoder(torch.nn.Module):
    """From a spectrogram to the keys and values that each layer of the decoder listens to."""

    def __init__(self, whisper: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.encoder = whisper.model.encoder
        self.listeners = torch.nn.ModuleList(layer.encoder_attn for layer in whisper.model.decoder.layers)

    def forward(self, features):
        x = self.encoder(features).last_hidden_state
        return [keys_and_values(attention, x) for attention in self.listeners]


def by_head(attention, x):
    return x.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)


def keys_and_values(attention, x):
    return [by_head(attention, attention.k_proj(x)), by_head(attention, attention.v_proj(x))]


def attend(attention, x, keys, values, mask=None):
    queries = by_head(attention, attention.q_proj(x))
    mixed = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask)
    return attention.out_proj(mixed.transpose(1, 2).flatten(2))


@vktrace.jit(donate_argnames="cache")
def best_token(decoder, token, position, cache, audio, allowed):
    logits, cache = decoder(token, position, cache, audio)
    return jnp.where(allowed, logits, -jnp.inf).argmax(), cache


class Transcriber:
    def __init__(self, name: str, language: str | None) -> None:
        self.processor = WhisperProcessor.from_pretrained(name)
        whisper = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()
        config, self.settings = whisper.config, whisper.generation_config
        heads, self.layers = config.decoder_attention_heads, config.decoder_layers
        self.cache_shape = (1, heads, config.max_target_positions, config.d_model // heads)

        def only(tokens) -> np.ndarray:
            return np.isin(np.arange(config.vocab_size), list(tokens))

        # What may come at each of the first positions. The model picks the language unless one is given.
        settings = self.settings
        languages = getattr(settings, "lang_to_id", {})
        if language is not None and f"<|{language}|>" not in (languages or ["<|en|>"]):
            raise ValueError(f"it has no language with the code {language!r}")
        prompt = [[settings.no_timestamps_token_id]]
        if languages:
            spoken = languages.values() if language is None else [languages[f"<|{language}|>"]]
            prompt = [spoken, [settings.task_to_id["transcribe"]], *prompt]
        words = only(range(settings.eos_token_id + 1)) & ~only(settings.suppress_tokens or ())
        first_word = words & ~only(settings.begin_suppress_tokens or ())
        self.allowed = vktrace.device_put([*map(only, prompt), first_word, words])

        features, index = (
            torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions),
            np.zeros(1, int),
        )
        self.encoder = vktrace.torch.load(Encoder(whisper), (features,))
        audio = [[torch.zeros(1, heads, config.max_source_positions, self.cache_shape[3])] * 2] * self.layers
        self.decoder = vktrace.torch.load(Decoder(whisper), (index, index, self.empty_cache(), audio))

    def empty_cache(self):
        return [[jnp.zeros(self.cache_shape) for _ in range(2)] for _ in range(self.layers)]

    def __call__(self, samples: np.ndarray) -> str:
        features = self.processor(samples, sampling_rate=RATE, return_tensors="np").input_features
        audio, cache = self.encoder(features), self.empty_cache()
        tokens = [self.settings.decoder_start_token_id]
        while tokens[-1] != self.settings.eos_token_id and len(tokens) < self.cache_shape[2]:
            position = len(tokens) - 1
            allowed = self.allowed[min(position, len(self.allowed) - 1)]
            step = np.array(tokens[-1:]), np.array([position])
            token, cache = best_token(self.decoder, *step, cache, audio, allowed)
            tokens.append(int(token))
        return self.processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", help="a WAV file of any length and rate, with integers or floats")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name on the hub, or a folder")
    parser.add_argument("--language", help="a code such as en or de; without one, the model listens for it")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="replace")
    try:
        samples = read_wav(options.file)
    except (OSError, ValueError, EOFError, ZeroDivisionError, UnboundLocalError, struct.error) as error:
        raise SystemExit(f"Cannot read {options.file} as a WAV file: {error}") from None
    parts = [part for part in windows(samples) if np.abs(part).max(initial=0) > SILENCE]
    if not parts:
        raise SystemExit(f"{options.file} is silent.")
    try:
        transcribe = Transcriber(options.model, options.language)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot use the model {options.model}: {error}") from None
    for part in parts:
        print(transcribe(part), flush=True)


if __name__ == "__main__":
    main()
