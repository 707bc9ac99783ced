"""A model version on disk: `model.json`, its checksum, and the files whose checksums it lists."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from otoflow.errors import OtoflowError
from otoflow.model.spec import ModelSpec
from otoflow.serialization import VersionedDocument, compute_sha256
from otoflow.storage.store import write_atomically

SPEC_FILE = "model.json"
SPEC_CHECKSUM_FILE = "model.json.sha256"
GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "model.keras"
HISTORY_FILE = "history.json"
EVIDENCE_FILE = "evidence.json"
ADAPTATIONS_FILE = "adaptations.json"
CARD_FILE = "MODEL_CARD.md"
REPORT_FILE = "report.html"


@dataclass(frozen=True)
class ModelDirectory:
    """A directory that holds one model, and its parsed `model.json`."""

    path: Path
    spec: ModelSpec

    @classmethod
    def write_manifest(cls, path: Path, spec: ModelSpec) -> Self:
        """Write `model.json` with the checksums of the files in `path`, and return the model.

        The checksum file of `model.json` is listed too, so deleting that file does not disable the
        check.
        """
        names = sorted({file.name for file in path.iterdir()} - {SPEC_FILE, SPEC_CHECKSUM_FILE})
        files = {name: compute_sha256((path / name).read_bytes()) for name in names}
        checksum = _compute_spec_checksum(spec.replace(files=files).to_json()).encode()
        write_atomically(path / SPEC_CHECKSUM_FILE, checksum)
        spec = spec.replace(files=files | {SPEC_CHECKSUM_FILE: compute_sha256(checksum)})
        write_atomically(path / SPEC_FILE, spec.to_json())
        return cls(path, spec)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Return the model in `path`, after verifying the checksum of its `model.json`."""
        if not (path / SPEC_FILE).is_file():
            raise OtoflowError(f"{path} is not an otoflow model: it has no {SPEC_FILE}")
        data = (path / SPEC_FILE).read_bytes()
        model = cls(path, ModelSpec.from_json(data, str(path / SPEC_FILE)))
        if SPEC_CHECKSUM_FILE in model.spec.files or (path / SPEC_CHECKSUM_FILE).exists():
            model.check_spec_checksum(model.read(SPEC_CHECKSUM_FILE).decode(errors="replace"))
        else:
            model._check_against_report()
        return model

    def compute_spec_checksum(self) -> str:
        return _compute_spec_checksum((self.path / SPEC_FILE).read_bytes())

    def check_spec_checksum(self, expected: str) -> None:
        if self.compute_spec_checksum() != expected:
            raise self._create_edited_error("does not match its checksum")

    def read(self, name: str) -> bytes:
        """Return the content of the model's file `name`, verified against its checksum."""
        if name not in self.spec.files or Path(name).name != name or not (self.path / name).is_file():
            raise OtoflowError(f"the model in {self.path} is incomplete: it has no {name}")
        data = (self.path / name).read_bytes()
        if compute_sha256(data) != self.spec.files[name]:
            raise OtoflowError(f"the model in {self.path} is damaged: {name} does not match its checksum")
        return data

    def read_document[Document: VersionedDocument](
        self, document_type: type[Document], name: str
    ) -> Document:
        """Return the model's file `name`, verified and parsed as `document_type`."""
        return document_type.from_json(self.read(name), str(self.path / name))

    def verify_checksums(self) -> None:
        """Raise OtoflowError if any file is missing or does not match its checksum."""
        for name in {GRAPH_FILE, *self.spec.files}:
            self.read(name)

    def _check_against_report(self) -> None:
        """Compare a `model.json` that has no checksum with the values in the checksummed report."""
        if REPORT_FILE not in self.spec.files:
            if (self.path / REPORT_FILE).exists():
                raise self._create_edited_error(f"does not list {REPORT_FILE}")
            return
        spec, report = self.spec, self.read(REPORT_FILE).decode(errors="replace")
        reported_thresholds = re.findall(r"<td>([\d.]+)</td><td>(?:validation F1|training)</td>", report)
        thresholds = [f"{decision.threshold:.3f}" for decision in spec.decisions.values()]
        if reported_thresholds and reported_thresholds != thresholds:
            raise self._create_edited_error(f"has other thresholds than its {REPORT_FILE}")
        if "<li>Synthetic: it was trained" in report and not spec.synthetic:
            raise self._create_edited_error(f"is not synthetic, unlike its {REPORT_FILE}")
        privacy_match = re.search(r"<li>Differentially private with (ε = \S+ and δ = \S+)", report)
        spec_guarantee = spec.privacy and f"ε = {spec.privacy.epsilon:.3g} and δ = {spec.privacy.delta:g}"
        if "Evaluation report" in report and (privacy_match[1] if privacy_match else None) != spec_guarantee:
            raise self._create_edited_error(f"has another privacy guarantee than its {REPORT_FILE}")

    def _create_edited_error(self, symptom: str) -> OtoflowError:
        return OtoflowError(
            f"the model in {self.path} was edited or is damaged: {SPEC_FILE} {symptom}; restore "
            "the file, or use "
            "`otoflow adapt` to fit thresholds to a site"
        )


def _compute_spec_checksum(data: bytes) -> str:
    """Return the SHA-256 of the values in the JSON `data`, without the entry of the checksum file itself."""
    values = json.loads(data)
    values.get("files", {}).pop(SPEC_CHECKSUM_FILE, None)
    return compute_sha256(json.dumps(values).encode())
