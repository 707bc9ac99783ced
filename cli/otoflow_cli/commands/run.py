from typing import Annotated

import typer

import otoflow_api
from otoflow_cli.commands.ingest import MappingFileOption, RaterOption, print_label_reports, show_ingestion
from otoflow_cli.options import Corrections, Labels, StoredDataset, TaxonomyFile
from otoflow_cli.terminal import print_table, show_progress_bars

RecipeName = Annotated[
    str, typer.Option(metavar="NAME_OR_FILE", help="A preset, such as accurate or method-a, or a YAML file.")
]


def run(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="SOURCE...", help="Directories, zip archives or s3://bucket/prefix."),
    ] = None,
    labels: Labels = None,
    corrections: Corrections = None,
    recipe: RecipeName = "default",
    taxonomy: TaxonomyFile = None,
    mapping: MappingFileOption = None,
    rater: RaterOption = "",
    gpus: Annotated[int, typer.Option(min=0, help="GPUs for fine-tuning and features.")] = 0,
    dataset: StoredDataset = None,
    from_version: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Train again on this version's data set and recipe.")
    ] = None,
) -> None:
    """Train and evaluate a model, and register it as challenger."""
    with show_progress_bars(), print_label_reports():
        version = otoflow_api.run(
            sources or (),
            dataset=dataset,
            from_version=from_version,
            labels=labels,
            corrections=corrections,
            recipe=recipe,
            taxonomy=taxonomy,
            mapping=mapping,
            rater=rater,
            gpus=gpus,
        )
    print_version(version)


def print_version(version: otoflow_api.Version) -> None:
    """Print the ingestion summary, verdicts and test metrics of a newly registered `version`."""
    from otoflow.model.card import describe_averaging
    from otoflow.model.directory import ModelDirectory
    from otoflow.model.evaluation_results import METRIC_NAMES
    from otoflow.model.verdict_table import tabulate_evidence

    if version.data:
        show_ingestion(version.data)
    results = {"Test split": version.evidence.overall} | version.evidence.sources
    spec = ModelDirectory.open(version.folder).spec
    print()
    print_table(*tabulate_evidence(spec.taxonomy, version.evidence).to_text(brief=True))
    print()
    print_table(
        [describe_averaging(spec).capitalize(), *results],
        (
            [METRIC_NAMES[name], *(result.metrics.get(name, "–") for result in results.values())]
            for name in ("samples_jaccard", "samples_f1", "macro_f1", "macro_auroc")
        ),
    )
    print(
        f"\nRegistered version {version.number}{' (synthetic)' if version.synthetic else ''} as challenger."
    )
    print(f"Report: {version.report}")
