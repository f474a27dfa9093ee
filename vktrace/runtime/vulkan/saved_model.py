"""The file in which `vktrace calibrate` keeps the model of one device."""

import dataclasses
import hashlib
import json
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vktrace.compiler.device_model import DeviceModel, Speed, Tile
from vktrace.core.files import replacing

# It also rises when kernels change so much that earlier measurements mislead.
FORMAT = 1


class SavedModel:
    """A device has one for each of its drivers, and for each family that a calibration started from."""

    def __init__(
        self,
        folder: Path,
        device: str,
        driver: str,
        version: str,
        abilities: Iterable[str],
        family: DeviceModel,
    ) -> None:
        name = re.sub(r"[^a-z0-9]+", "-", f"{device} {driver} {family.name}".lower()).strip("-")
        self.path, self._device, self._family = folder / f"{name}.json", device, family
        # A change in any of these makes the measurements stale.
        self._circumstances = {
            "the driver": version,
            "what the shader compiler accepts": sorted(abilities),
            "the family's own model": _digest(_encode(family)),
        }

    def save(self, model: DeviceModel) -> None:
        contents = {"format": FORMAT, "measured with": self._circumstances, "model": _encode(model)}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path, follow_links=False) as file:
            file.write(json.dumps(contents | {"checksum": _digest(contents)}, indent=1).encode())

    def forget(self) -> bool:
        """Whether there was one."""
        existed = self.path.exists()
        self.path.unlink(missing_ok=True)
        return existed

    def load(self) -> DeviceModel | None:
        """The model, if there is one. A file that cannot be used gets a warning."""
        try:
            found = self._decode(json.loads(self.path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            found = f"it cannot be read ({error.strerror})"
        except (ValueError, TypeError, KeyError):
            found = "it is damaged"
        if isinstance(found, DeviceModel):
            return found
        warnings.warn(
            f"The calibration of {self._device} in {self.path} is ignored, because {found}. "
            "Run `vktrace calibrate` to measure again, or `vktrace calibrate --forget` to remove it.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None

    def _decode(self, contents: Any) -> DeviceModel | str:
        if contents["format"] != FORMAT:
            return f"it has format {contents['format']}, and this vktrace reads format {FORMAT}"
        if contents.pop("checksum") != _digest(contents):
            return "it is damaged"
        for what, now in self._circumstances.items():
            if contents["measured with"][what] != now:
                return f"{what} has changed since"
        fields = {name: _as_tuples(value) for name, value in contents["model"].items()}
        fields["tiles"] = {Tile(*tile): Speed(*speed) for tile, speed in fields["tiles"]}
        return dataclasses.replace(self._family, **fields)


def _encode(model: DeviceModel) -> dict[str, Any]:
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    return fields | {"tiles": list(model.tiles.items())}


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _digest(contents: object) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
