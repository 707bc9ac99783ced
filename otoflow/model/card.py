"""The model card: a version's intended use, limitations and results."""

from itertools import combinations

from otoflow.model.evaluation_results import METRIC_NAMES, Estimate, Evidence, LabelResult
from otoflow.model.spec import ModelSpec
from otoflow.model.verdict_table import tabulate_evidence
from otoflow.model.verdicts import VERDICT_METHOD

INTENDED_USE = (
    "It reads otoscopy pictures to support research and a clinician's judgement. "
    "It is not a certified medical device."
)
MIN_RELIABLE_SUPPORT = 10


def get_support_unit(spec: ModelSpec) -> str:
    """Return the unit of `support`. Sites release unit counts, which need far less noise than image
    counts.
    """
    if spec.dataset:
        return "test images"
    return f"test {spec.privacy.unit}s" if spec.privacy else "test patients or groups"


def describe_averaging(spec: ModelSpec) -> str:
    """Return what each figure is a mean over, which differs between central and federated versions."""
    if spec.dataset:
        return "averaged over images"
    return f"averaged over {spec.privacy.unit}s" if spec.privacy else "averaged over patients or groups"


def get_label_estimates(result: LabelResult) -> dict[str, Estimate]:
    """Return the estimates to show for a label: none if no test image has it, as all would be vacuous."""
    if not result.support:
        return {}
    return result.metrics | (
        {"calibration_error": result.calibration_error} if result.calibration_error else {}
    )


def list_caveats(spec: ModelSpec, evidence: Evidence) -> list[str]:
    """Return the limitations of the version and its metrics, as plain-text sentences."""

    def format_titles(labels: list[str] | tuple[str, ...]) -> str:
        return ", ".join(spec.taxonomy[label].title for label in labels)

    notes = []
    if spec.synthetic:
        notes.append(
            "Synthetic: it was trained on generated images. Its figures say nothing about real ears."
        )
    if spec.privacy:
        unit = {
            "patient": "one patient",
            "group": "one inferred group of images, conditional on that grouping; this is not patient-level",
        }[spec.privacy.unit]
        notes.append(
            f"Differentially private with ε = {spec.privacy.epsilon:.3g} and δ = {spec.privacy.delta:g} for "
            f"adding or removing {unit}. Every count and figure is noised."
        )
        if spec.privacy.shared_noise:
            notes.append(spec.privacy.shared_noise.describe_assumption())
    if spec.recipe.output == "softmax":
        notes.append("Its classes are exclusive: it always reports exactly one.")
    elif spec.seen_together is None:
        notes.append("Which findings were seen together in training is not known outside the sites.")
    elif not spec.seen_together:
        notes.append(
            "Findings were never seen together in training: no image had more than one. "
            "How it does on an ear with several is untested."
        )
    else:
        observed_pairs = {frozenset(pair) for pair in spec.seen_together}
        unobserved_pairs = [
            pair for pair in combinations(spec.labels, 2) if frozenset(pair) not in observed_pairs
        ]
        if unobserved_pairs:
            pair_list = "; ".join(
                f"{format_titles([first])} with {format_titles([second])}"
                for first, second in unobserved_pairs[:20]
            )
            remainder = f"; and {len(unobserved_pairs) - 20} more pairs" if len(unobserved_pairs) > 20 else ""
            notes.append(f"These findings were never seen together in training: {pair_list}{remainder}.")
    if rare_labels := [
        label for label, result in evidence.overall.labels.items() if result.support < MIN_RELIABLE_SUPPORT
    ]:
        notes.append(
            f"Under {MIN_RELIABLE_SUPPORT} {get_support_unit(spec)}, too few for a verdict of fit, have: "
            f"{format_titles(rare_labels)}."
        )
    if evidence.flagged:
        notes.append(
            f"When served, {evidence.flagged:.1%} of the test images would be held back for review as blank, "
            "blurred or unfamiliar. The verdicts count their findings as not found; the other figures count "
            "them as reported."
        )
    if incomplete_sites := [
        site for site, (answered, requested) in evidence.site_rounds.items() if answered < requested
    ]:
        notes.append(
            f"These sites missed rounds of training, and so shaped it less: {', '.join(incomplete_sites)}."
        )
    if spec.not_assessed:
        notes.append(
            f"It does not assess, and its silence does not rule out: {format_titles(spec.not_assessed)}."
        )
    return notes


def render_model_card(spec: ModelSpec, evidence: Evidence) -> str:
    """Return the model card as Markdown."""
    encoder, overall = spec.recipe.encoder, evidence.overall
    label_metrics = ("precision", "recall", "f1", "auroc", "calibration_error")
    initialisation = f"from the weights {encoder.weights}" if encoder.weights else "pretrained"
    if encoder.stage_count:
        backbone = f"the first {encoder.stage_count} stages of {encoder.backbone}"
    else:
        backbone = encoder.backbone
    lines = [
        "# otoflow eardrum classifier",
        f"{INTENDED_USE} Recipe {escape_markdown(spec.recipe.name)}: {escape_markdown(backbone)} at "
        f"{encoder.image_size} pixels, {initialisation if encoder.pretrained else 'trained from scratch'}.",
        "## Limits",
        "\n".join(f"- {escape_markdown(note)}" for note in list_caveats(spec, evidence)),
        "## Results",
        f"{overall.images:.0f} {get_support_unit(spec)} from {escape_markdown(', '.join(evidence.sources))}. "
        f"{evidence.method}",
        format_table(*tabulate_evidence(spec.taxonomy, evidence).to_text()),
        VERDICT_METHOD,
        format_table(
            ["Metric", f"Value, {describe_averaging(spec)}"],
            [[METRIC_NAMES[name], str(estimate)] for name, estimate in overall.metrics.items()],
        ),
        format_table(
            ["Finding", get_support_unit(spec).capitalize(), *(METRIC_NAMES[name] for name in label_metrics)],
            [
                [spec.taxonomy[label].title, f"{result.support:.0f}"]
                + [str(get_label_estimates(result).get(name, "–")) for name in label_metrics]
                for label, result in overall.labels.items()
            ],
        ),
    ]
    if evidence.site_rounds:
        rows = [
            [site, f"{answered} of {requested}"]
            for site, (answered, requested) in evidence.site_rounds.items()
        ]
        lines.append(format_table(["Site", "Rounds answered"], rows))
    return "\n\n".join(lines) + "\n"


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table with escaped cells."""
    return "\n".join(
        f"| {' | '.join(map(escape_markdown, row))} |" for row in (header, ["---"] * len(header), *rows)
    )


def escape_markdown(text: str) -> str:
    """Return `text` on one line with Markdown syntax escaped. Names in it are user input."""
    return "".join(
        f"\\{character}" if character in r"\`*_[]<>|&#" else character for character in " ".join(text.split())
    )
