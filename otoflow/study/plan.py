"""A study's plan, which is validated in full before its first trial is run."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.sources import Source
from otoflow.errors import OtoflowError
from otoflow.ingestion.ingest import IngestionResult, ingest_sources
from otoflow.serialization import ImmutableModel, VersionedDocument, compute_sha256
from otoflow.storage.store import Store
from otoflow.study.cohort import StudyCohort
from otoflow.study.designs import get_design
from otoflow.study.designs.design import Design, TrialGrid
from otoflow.study.trial_runner import check_trial
from otoflow.study.trials import StudyTrial, TrialResultStore, get_study_prefix


class StudyRequest(ImmutableModel):
    """A study's arguments, from the command or the pipeline. YAML is passed as text, not as files."""

    name: str
    sources: tuple[str, ...] = ()
    sites: dict[Annotated[str, Field(min_length=1, max_length=100)], str] = Field(default_factory=dict)
    labels: str = ""
    site_labels: dict[str, str] = Field(default_factory=dict)
    recipe: str = ""
    taxonomy: str = ""
    mapping: str = ""
    rater: str = ""
    settings: str = ""

    def create_design(self) -> Design:
        """Return the design called `name`, with `settings` validated."""
        design_class = get_design(self.name)
        return design_class.from_yaml(self.settings, f"the {design_class.NAME} study")

    def ingest_sources(self, store: Store) -> IngestionResult:
        """Ingest all the sources and sites into `store`, and return the result."""
        unknown_sites = self.site_labels.keys() - self.sites.keys()
        if unknown_sites:
            raise OtoflowError(f"--labels names {', '.join(sorted(unknown_sites))}, which no --site does")
        if self.labels and self.site_labels:
            raise OtoflowError(
                "give one label file for all the images, or one NAME=FILE a site, but not both"
            )
        label_files = {
            Source.open(self.sites[name]).files.uri: file for name, file in self.site_labels.items()
        }
        uris = [*self.sources, *self.sites.values()]
        taxonomy = Taxonomy.load(self.taxonomy)
        return ingest_sources(
            store, uris, taxonomy, label_files or self.labels or None, self.mapping, self.rater
        )


class Study(VersionedDocument):
    FORMAT: ClassVar[str] = "otoflow.study"
    VERSION: ClassVar[int] = 1

    name: str
    id: str
    """Equal only for studies that have the same settings and the same trials."""
    settings: dict[str, Any]
    cohort: StudyCohort
    grid: TrialGrid

    @classmethod
    def from_request(cls, store: Store, request: StudyRequest) -> Self:
        """Ingest the images of `request` and return the study, with every trial validated."""
        design = request.create_design()
        recipe = Recipe.parse(request.recipe or design.RECIPE)
        ingestion = request.ingest_sources(store)
        cohort = StudyCohort.from_ingestion(ingestion, request.sites, design.only)
        grid = design.create_grid(store, cohort, recipe)
        if ingestion.rejected:
            note = f"Files rejected: {len(ingestion.rejected)}. `otoflow ingest` lists them with the reasons."
            grid = grid.replace(notes=(*grid.notes, note))
        trials = [trial for arm_trials in grid.arms.values() for trial in arm_trials]
        datasets = {
            split: split.split_cohort(cohort) for split in dict.fromkeys(trial.split for trial in trials)
        }
        for trial in dict.fromkeys(trial.replace(repeat=0) for trial in trials):
            check_trial(trial, datasets[trial.split])
        id_inputs = [
            design.NAME,
            design.compute_fingerprint(),
            *map(TrialResultStore(store, cohort).compute_trial_hash, trials),
        ]
        return cls(
            name=design.NAME,
            id=compute_sha256(repr(id_inputs).encode())[:12],
            settings=design.model_dump(mode="json"),
            cohort=cohort,
            grid=grid,
        )

    @cached_property
    def design(self) -> Design:
        return get_design(self.name).from_values(self.settings, f"the {self.name} study")

    @cached_property
    def trials(self) -> list[StudyTrial]:
        """The distinct trials, each of which may belong to several arms."""
        return list(dict.fromkeys(trial for arm_trials in self.grid.arms.values() for trial in arm_trials))

    @cached_property
    def recipes(self) -> dict[Recipe, list[str]]:
        """The arm names for each recipe that the trials run. A design may adapt the requested one."""
        recipes: dict[Recipe, list[str]] = {}
        for name, trials in self.grid.arms.items():
            recipes.setdefault(trials[0].recipe, []).append(name)
        return recipes

    def partition_trials(self, task_count: int) -> list[list[int]]:
        """Return the indices into `trials` for each of at most `task_count` tasks.

        If there are several encoders, all the trials of one encoder go to the same task.
        """
        if task_count < 1:
            raise OtoflowError(f"tasks is {task_count}; give 1 or more")
        encoders = list(dict.fromkeys(trial.recipe.encoder for trial in self.trials))
        partition_keys: Sequence[int] = range(len(self.trials))
        if len(encoders) > 1:
            partition_keys = [encoders.index(trial.recipe.encoder) for trial in self.trials]
        indices_by_task: dict[int, list[int]] = {}
        for index, partition_key in enumerate(partition_keys):
            indices_by_task.setdefault(partition_key % task_count, []).append(index)
        return list(indices_by_task.values())

    def save(self, store: Store) -> str:
        """Write the plan and return its key. Tasks pass only the key, so no artifact lists images."""
        key = f"{get_study_prefix(self.cohort)}/plans/{self.id}.json"
        store.write(key, self.to_json())
        return key

    @classmethod
    def load(cls, store: Store, key: str) -> Self:
        if not store.exists(key):
            raise OtoflowError(
                f"the study's plan {key} no longer exists, as after a patient's erasure; run the study again"
            )
        return cls.from_json(store.read(key), key)
