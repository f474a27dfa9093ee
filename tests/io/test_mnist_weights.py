"""The weight file: its exact bytes, placeholders, bad files, and saving without loss."""

import errno
import itertools
import os
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vktrace
import vktrace.numpy as jnp
from tests.io.reading import attempt, damaged, refusal
from vktrace.io import load_mnist_weights, save_mnist_weights

HEADER = b"TSNM\x01\0\0\0"
PLACEHOLDER = ([0], [0])


def encode(layers):
    tensors = [np.asarray(tensor, "<f4") for layer in layers for tensor in layer]
    return HEADER + b"".join(struct.pack("<I", tensor.size) + tensor.tobytes() for tensor in tensors)


def network(*sizes):
    rng = np.random.default_rng(0)
    return [
        (rng.standard_normal((outputs, inputs), np.float32), rng.standard_normal(outputs, np.float32))
        for inputs, outputs in itertools.pairwise(sizes)
    ]


def assert_same_layers(actual, expected):
    for found, wanted in zip(itertools.chain(*actual), itertools.chain(*expected), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.bin"


@pytest.mark.parametrize("sizes", [(784, 128, 64, 10), (784, 10), (1, 1), (5, 1, 1, 4, 3, 2, 1)], ids=str)
def test_saving_writes_the_specified_bytes_and_loading_undoes_it(path, sizes):
    layers = network(*sizes)
    save_mnist_weights(path, layers)
    assert path.read_bytes() == encode(layers)
    assert_same_layers(load_mnist_weights(str(path)), layers)


def test_device_arrays_other_dtypes_and_other_orders_are_saved(path):
    weight = np.arange(6).reshape(3, 2)
    save_mnist_weights(path, [(weight.T, jnp.ones(2, jnp.bfloat16))])
    assert path.read_bytes() == encode([([0, 2, 4, 1, 3, 5], [1, 1])])


@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1), (3, 2)])
def test_placeholders_around_the_layers_are_skipped(path, before, after):
    layers = network(6, 4, 1)
    path.write_bytes(encode([PLACEHOLDER] * before + layers + [PLACEHOLDER] * after))
    assert_same_layers(load_mnist_weights(path), layers)


GOOD = encode(network(4, 3, 2))
FAULTS = {
    "cut off after 5 of its header's 8 bytes": GOOD[:5],
    "magic number is 0x54534E4D": b"MNST" + GOOD[4:],
    "version is 2": b"TSNM\x02" + GOOD[5:],
    "cut off in the count at byte 8": GOOD[:10],
    "cut off or damaged": GOOD[:-1],
    "has no bias": GOOD[:-12],
    "is 4294967295, which runs past the file's size": HEADER + b"\xff" * 8,
    "the count at byte 8 is 0": HEADER + bytes(8),
    "no layers": encode([PLACEHOLDER]),
    "7 weights, which is not a multiple of its 2 biases": encode([(np.ones(7), np.ones(2))]),
    "layer 1 takes 5 inputs, but layer 0 gives 1000 outputs": encode(network(1000, 1000) + network(5, 2)),
    "layer 1 takes 1 inputs": encode([*network(4, 3), PLACEHOLDER, *network(3, 2)]),
    "limit of 4096 layers": HEADER + encode([PLACEHOLDER])[8:] * 100_000,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_file_is_refused_with_its_cause_before_a_large_allocation(path, cause):
    assert cause in refusal(load_mnist_weights, path, FAULTS[cause])


FILES = st.lists(st.integers(1, 4), min_size=2, max_size=5).map(lambda sizes: encode(network(*sizes)))


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(data=st.binary() | damaged(FILES))
def test_any_bytes_give_layers_that_chain_or_our_error(tmp_path_factory, data):
    outcome = attempt(load_mnist_weights, tmp_path_factory.getbasetemp() / "fuzzed.bin", data)
    if isinstance(outcome, list):
        assert encode(outcome)[8:] in data
        assert all(weight.shape[:1] == bias.shape for weight, bias in outcome)
        assert all(first[0].shape[0] == second[0].shape[1] for first, second in itertools.pairwise(outcome))


UNSAVABLE = {
    "1 to 4096 layers": [],
    "pairs": [np.ones((2, 3))],
    "real numbers": [(np.ones((2, 3), complex), np.ones(2))],
    "transposed": [(np.ones((3, 2)), np.ones(2))],
    r"shapes \(2, 0\) and \(2,\)": [(np.ones((2, 0)), np.ones(2))],
    "chain": network(4, 3) + network(2, 2),
    "placeholder": [*network(3, 1), ([[0]], [0])],
}


@pytest.mark.parametrize("cause", UNSAVABLE)
def test_layers_that_would_not_load_again_are_refused(path, cause):
    with pytest.raises(vktrace.VktraceError, match=cause):
        save_mnist_weights(path, UNSAVABLE[cause])
    assert not path.exists()


def test_a_failed_save_keeps_the_old_file_and_leaves_no_other(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(GOOD)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_mnist_weights(path, network(2, 2))
    assert path.read_bytes() == GOOD
    assert list(path.parent.iterdir()) == [path]


def test_saving_into_a_missing_folder_names_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"weights\.bin"):
        save_mnist_weights(tmp_path / "missing" / "weights.bin", network(2, 2))


def test_saving_keeps_links_and_permissions(path):
    path.touch(0o600)
    link = path.with_name("latest.bin")
    link.symlink_to(path)
    save_mnist_weights(link, network(4, 3, 2))
    assert link.is_symlink()
    assert path.read_bytes() == GOOD
    assert path.stat().st_mode & 0o777 == 0o600
