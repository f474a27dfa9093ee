"""The speech to text example, on speech that a Piper voice makes."""

import importlib
import json
import re
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile
from scipy.signal import resample_poly

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WORDS = "the weather is very nice today and we are going to the park"
SOUNDS = "ðə wˈɛðɚɹ ɪz vˈɛɹi nˈaɪs tədˈeɪ, ænd wiː ɑːɹ ɡˈoʊɪŋ tə ðə pˈɑːɹk."  # noqa: RUF001


@pytest.fixture
def example():
    return importlib.import_module("examples.transcribe")


def speech():
    """Samples and their rate."""
    download = importlib.import_module("huggingface_hub").hf_hub_download
    path, settings = (download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    settings = json.loads(Path(settings).read_text(encoding="utf-8"))
    ids = [settings["phoneme_id_map"][each][0] for each in f"^_{'_'.join(SOUNDS)}_$"]
    inputs = {"input": [ids], "input_lengths": [len(ids)], "scales": np.array([0, 1, 0], np.float32)}
    session = importlib.import_module("onnxruntime").InferenceSession(path)
    samples = session.run(None, {name: np.asarray(x) for name, x in inputs.items()})[0].ravel()
    return 0.8 * samples / np.abs(samples).max(), settings["audio"]["sample_rate"]


def write_integers(path, channels, rate, width):
    levels = np.round(channels * (2 ** (8 * width - 1) - 1)).astype("<i4") + 128 * (width == 1)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels.shape[1], width, rate, 0, "NONE", ""))
        file.writeframes(levels.astype("<i4").view(np.uint8).reshape(-1, 4)[:, :width].tobytes())


@pytest.mark.download
@pytest.mark.parametrize(("rate", "width"), [(8000, 1), (44100, 2), (48000, 3), (16000, 4), (22050, None)])
def test_every_format_gives_the_same_samples(example, tmp_path, rate, width):
    tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    channels = np.stack([0.8 * tone, 0.2 * tone], 1)
    if width:
        write_integers(tmp_path / "tone.wav", channels, rate, width)
    else:
        wavfile.write(tmp_path / "tone.wav", rate, channels.astype(np.float32))
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)
    np.testing.assert_allclose(example.read_wav(tmp_path / "tone.wav")[99:-99], expected[99:-99], atol=0.01)


@pytest.mark.download
def test_long_speech_is_cut_at_a_pause(example):
    samples = np.ones(70 * 16000)
    samples[25 * 16000 : 26 * 16000] = 0
    parts = list(example.windows(samples))
    assert parts[0][-1] == 0 and max(map(len, parts)) <= 30 * 16000 and sum(map(len, parts)) == len(samples)


@pytest.mark.download
@pytest.mark.parametrize(
    "contents", [b"", b"ID3 is no wave", b"RIFF\x04\0\0\0WAVE", b"RIFF\x24\0\0\0WAVEfmt \x10\0"]
)
def test_a_broken_file_is_named(example, tmp_path, monkeypatch, contents):
    (tmp_path / "bad.wav").write_bytes(contents)
    monkeypatch.setattr(sys, "argv", ["transcribe.py", str(tmp_path / "bad.wav")])
    with pytest.raises(SystemExit, match=r"Cannot read .*bad\.wav as a WAV file"):
        example.main()


@pytest.mark.large_models
def test_speech_becomes_its_words(tmp_path):
    samples, rate = speech()
    doubled = resample_poly(samples, 2, 1)
    write_integers(tmp_path / "speech.wav", np.stack([doubled, doubled / 2], 1), 2 * rate, 3)
    command = [sys.executable, "examples/transcribe.py", str(tmp_path / "speech.wav")]
    run = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr
    assert re.findall(r"\w+", run.stdout.lower()) == WORDS.split()
