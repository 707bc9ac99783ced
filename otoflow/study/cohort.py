"""The images that a study pools, each with its group and its hospital."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

from otoflow.data.dataset import DataSet, Sample
from otoflow.data.sources import open_sources
from otoflow.errors import OtoflowError
from otoflow.ingestion.ingest import IngestionResult
from otoflow.serialization import ImmutableModel


class StudyCohort(ImmutableModel):
    dataset: DataSet
    """A sample's source is its hospital. Its split is ignored, since each trial makes its own."""
    version: str
    """The id of the ingested data set that the images come from."""
    copies: dict[str, int]
    """The file count of each image that is in more than one file."""

    @classmethod
    def from_ingestion(
        cls, ingestion: IngestionResult, sites: Mapping[str, str], only: Sequence[str] = ()
    ) -> Self:
        """Return the cohort of `ingestion`.

        `sites` maps hospital names to sources. If `only` names labels, images with none of them are
        dropped.
        """
        dataset = ingestion.dataset
        paths = ingestion.paths
        samples = _assign_hospitals(dataset.samples, paths, sites)
        if only:
            samples = _filter_by_labels(
                samples, {dataset.taxonomy.resolve_label(name, "only") for name in only}
            )
        copies = {
            sample.image: len(paths[sample.image]) for sample in samples if len(paths[sample.image]) > 1
        }
        return cls(dataset=dataset.replace(samples=samples), version=dataset.id, copies=copies)

    @property
    def samples(self) -> tuple[Sample, ...]:
        return self.dataset.samples

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.dataset.count_labels())

    @cached_property
    def hospitals(self) -> list[str]:
        return sorted({sample.source for sample in self.samples})

    @cached_property
    def groups(self) -> int:
        return len({sample.group for sample in self.samples})

    @cached_property
    def exclusive(self) -> bool:
        """Whether every image has exactly one diagnosis, or an uncertain one."""
        return len(self.labels) > 1 and all(
            len(sample.present) == 1 or (not sample.present and sample.not_assessed)
            for sample in self.samples
        )

    def get_label_title(self, label: str) -> str:
        return self.dataset.taxonomy[label].title


def _assign_hospitals(
    samples: Sequence[Sample], paths: Mapping[str, list[str]], sites: Mapping[str, str]
) -> list[Sample]:
    """Return `samples` with each source replaced by its hospital's name in `sites`.

    This is done after ingestion, so that a withdrawal of consent still finds the source by its original
    name.
    """
    prefixes = {name: open_sources([uri])[0].get_file_uri("") for name, uri in sites.items()}
    for name, prefix in prefixes.items():
        for other_name, other_prefix in prefixes.items():
            if other_name != name and prefix.startswith(other_prefix):
                raise OtoflowError(
                    f"the source of {name} ({sites[name]}) is all or part of that of {other_name}; "
                    "give each hospital its own images"
                )

    def assign_hospital(sample: Sample) -> Sample:
        files = paths[sample.image]
        names = [name for name, prefix in prefixes.items() if any(file.startswith(prefix) for file in files)]
        return sample.replace(source=min(names)) if names else sample

    return list(map(assign_hospital, samples))


def _filter_by_labels(samples: Sequence[Sample], labels: set[str]) -> list[Sample]:
    """Return the samples that have any of `labels`, with their other labels removed."""
    missing_labels = labels.difference(*(sample.present for sample in samples))
    if missing_labels:
        raise OtoflowError(f"only: no image shows {', '.join(sorted(missing_labels))}; leave it out")
    return [
        sample.replace(present=[label for label in sample.present if label in labels])
        for sample in samples
        if labels.intersection(sample.present)
    ]
