"""The manual is true: its code runs as it is printed, and its links and lists are complete.

A page's Python blocks and shell commands run in order, in an empty folder. A `text` block right after
a Python block is what that block prints or raises.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import vktrace
from tests.distributed.test_mpi import OPEN_MPI

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]}

# A step that matches one of these runs only under that marker.
MARKERS = {
    "frameworks": r"import torch|torch\.(load|compile)\(|load_state_dict",
    "mpi": r"^mpiexec ",
    "download": r"examples/(chat|classify|embed)\.py",
}
# These install or build packages, start the tests, measure, or need a second host.
# Only their paths are checked.
NEVER_RUN = (
    r"^(\w+=\S+ +)*(pip install|python3? -m (venv|build)|auditwheel|abi3audit|\./run|python benchmarks/)"
    r"|^mpiexec .* --?hosts? "
)
DATA_LANGUAGES = {"text", "json", "glsl", "mermaid"}


class Step(NamedTuple):
    language: str
    code: str
    line: int
    output: str | None = None

    @property
    def marker(self):
        return next((name for name, pattern in MARKERS.items() if re.search(pattern, self.code)), None)

    @property
    def runs(self):
        return self.language == "python" or not re.search(NEVER_RUN, self.code)


def steps_of(page):
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"(?ms)^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", text + "\n"):
        language, code, output = block.groups()
        line = text.count("\n", 0, block.start(2))
        if language == "python":
            yield Step(language, code, line, output)
        elif language == "sh":
            commands = (each.strip() for each in code.replace("\\\n", " ").splitlines())
            yield from (Step(language, each, line) for each in commands if each and each[0] != "#")
        else:
            assert language in DATA_LANGUAGES, f"{page.name}:{line} has a block that no test would run"


def write_classifier():
    from onnx import TensorProto, helper, numpy_helper, save

    graph = helper.make_graph(
        [
            helper.make_node("GlobalAveragePool", ["images"], ["pooled"]),
            helper.make_node("Flatten", ["pooled"], ["features"]),
            helper.make_node("MatMul", ["features", "weight"], ["logits"]),
        ],
        "classifier",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(np.ones((3, 10), np.float32), "weight")],
    )
    save(helper.make_model(graph), "model.onnx")


def write_weights():
    os.mkdir("out")
    vktrace.io.save_mnist_weights("out/mnist_weights.bin", [(np.ones((10, 784)), np.arange(10.0))])


def write_photo():
    from PIL import Image

    Image.radial_gradient("L").save("photo.jpg")


# The files that a reader brings along.
FILES = {"model.onnx": write_classifier, "out/mnist_weights.bin": write_weights, "photo.jpg": write_photo}


def same_layers(path, layers):
    return vktrace.tree.all(vktrace.tree.map(np.array_equal, vktrace.io.load_mnist_weights(path), layers))


# What a page's names hold in the end, where the page prints nothing to compare.
OUTCOMES = {
    "checkpoints.md": lambda names: names["small"]["params"]["weight"].bits == 8,
    "distributed.md": lambda names: names["mean"]["w"].tolist() == [0, 0, 0],
    "extending.md": lambda names: [y.tolist() for y in np.load("logits.npz").values()] == [[[784] * 10]],
    "layers.md": lambda names: names["slope"].tolist() == [[2, 2, 2]],
    "mnist.md": lambda names: same_layers("weights.bin", names["layers"]),
    "model-graphs.md": lambda names: names["resumed"].steps == names["graph"].steps + 4,
    "onnx.md": lambda names: names["tuned"](names["images"])[0].argmax() in (3, 7),
    "quantization.md": lambda names: names["layer"].lower(np.ones((1, 512)), names["w"]).dispatch_count == 1,
}


def run_python(page, step, names):
    code = compile("\n" * step.line + step.code, str(page), "exec")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(code, names)
        except vktrace.VktraceError as error:
            if step.output is None:
                raise
            print(f"{type(error).__name__}: {error}")
    if step.output is not None:
        # The reader's file has another name.
        got, shown = (re.sub(r"at \S+:\d+,", "at", text) for text in (printed.getvalue(), step.output))
        assert got == shown


def run_command(step):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, **OPEN_MPI, "PATH": path, "MNIST_DIR": ""}
    # These take minutes on a CPU driver, and the examples' own tests run them on Vulkan.
    if step.marker or step.code.startswith("JAX_PLATFORMS="):
        environment["VKTRACE_DEVICE"] = "numpy"
    result = subprocess.run(
        step.code, shell=True, env=environment, input="", capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, f"{step.code}\n{result.stderr}"


def cases():
    for name, page in PAGES.items():
        for marker in dict.fromkeys(step.marker for step in steps_of(page) if step.runs):
            marks = [getattr(pytest.mark, marker)] if marker else []
            yield pytest.param(page, marker, marks=marks, id=f"{name}-{marker}" if marker else name)


@pytest.mark.parametrize(("page", "marker"), list(cases()))
def test_a_pages_code_runs(page, marker, tmp_path, monkeypatch):
    steps = [step for step in steps_of(page) if step.runs and step.marker in (None, marker)]
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for file, write in FILES.items():
        if any(file in step.code for step in steps):
            write()
    names = {}
    for step in steps:
        if step.language == "python":
            run_python(page, step, names)
        else:
            run_command(step)
    assert page.name not in OUTCOMES or OUTCOMES[page.name](names)


def headings(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", text)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not heading or heading in headings(target)
    folders = "benchmarks|docs|examples|kernels|tests|vktrace"
    for path in re.findall(rf"(?<![\w/.])(?:{folders})/[\w/.-]*[\w/]", text):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert {"README.md", *re.findall(r"\]\((?:docs/)?([\w-]+\.md)", readme)} == set(PAGES)


def test_the_quick_start_lists_every_example():
    listed = re.findall(r"\(\.\./examples/(.*?)\)", PAGES["quick-start.md"].read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(file.name for file in (ROOT / "examples").glob("*.py"))


def test_the_runtime_page_lists_every_variable():
    code = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "vktrace").rglob("*.py"))
    listed = re.findall(r"(?m)^\| `(VKTRACE_\w+)`", PAGES["runtime.md"].read_text(encoding="utf-8"))
    assert set(listed) == set(re.findall(r"VKTRACE_\w+", code))


def test_the_model_of_scaling_agrees_with_the_measured_exchange():
    text = PAGES["distributed.md"].read_text(encoding="utf-8")

    def numbers(pattern):
        found = re.findall(pattern.replace("N", r"([\d.,]+)"), text)
        return np.array([[float(each.replace(",", "")) for each in row] for row in found])

    ((fixed, host, ring),) = numbers("`fixed` is N ms, `host` N GB/s and `ring` N GB/s")
    kibibytes, measured, _ = numbers(r"\| N \| N \| N \|")[[0, -1]].T
    # A ring of two moves the size once. The page rounds to two digits.
    np.testing.assert_allclose(fixed + kibibytes * 1024e-6 * (2 / host + 1 / ring), measured, rtol=0.06)
    size, step, cost, gain = numbers(r"\| N MB \| N ms \| N ms, N \|").T
    np.testing.assert_allclose(fixed + size * (2 / host + 1.75 / ring), cost, rtol=0.06)
    np.testing.assert_allclose(8 * step / (step + cost), gain, rtol=0.06)
