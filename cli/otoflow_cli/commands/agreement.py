import json
from typing import Annotated

import typer

from otoflow_api.central import read_mapping
from otoflow_cli.commands.ingest import MappingFileOption
from otoflow_cli.options import Json, TaxonomyFile
from otoflow_cli.terminal import escape_control_characters, print_note, print_table


def agreement(
    file: Annotated[str, typer.Argument(help="A label file with several raters.")],
    taxonomy: TaxonomyFile = None,
    mapping: MappingFileOption = None,
    as_json: Json = False,
) -> None:
    """Show the agreement between each pair of raters, overall and by finding."""
    from otoflow.config.taxonomy import Taxonomy
    from otoflow.labels.name_resolver import Vocabulary
    from otoflow.metrics.agreement import compute_file_agreements

    vocabulary = Vocabulary.from_mapping_text(Taxonomy.from_file(taxonomy), read_mapping(mapping))
    pairs = compute_file_agreements(file, vocabulary, print_note)
    if as_json:
        print(json.dumps({"pairs": [pair.model_dump() for pair in pairs]}))
        return
    for pair in pairs:
        print(escape_control_characters(f"{pair.first} against {pair.second}, on {pair.images} images"))
        print(
            f"Samples Jaccard {pair.samples_jaccard:.2f}, samples F1 {pair.samples_f1:.2f}, "
            f"mean kappa {_format_metric(pair.mean_kappa)}\n"
        )
        print_table(
            ["Finding", "Marked", "Both", f"Only {pair.first}", f"Only {pair.second}", "F1", "Kappa"],
            (
                [
                    vocabulary.taxonomy[label].title,
                    scores.marked,
                    *map(
                        _format_metric,
                        (scores.both, scores.first_only, scores.second_only, scores.f1, scores.kappa),
                    ),
                ]
                for label, scores in pair.labels.items()
            ),
        )
        print()
    print(
        "Marked: images on which either rater gave the finding. The next three columns are shares of those."
    )


def _format_metric(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}"
