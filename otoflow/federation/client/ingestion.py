"""Ingestion at a site: each image is assigned to a privacy unit, and each unit to a permanent split.

With patient ids, a unit and its split depend on a keyed hash of that id alone, and copies are merged only
within a unit, so one patient's presence changes nothing about another. Inferred groups do depend on the other
images; they are frozen when first seen, and the guarantee is conditional on them.
"""

import hmac
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from otoflow.config.recipe import Augmentation, Recipe
from otoflow.data.dataset import LabelledImage, Sample, Split
from otoflow.data.patient_ids import normalize_patient_id
from otoflow.data.provenance import compute_pseudonym, get_or_create_pseudonym_key
from otoflow.data.pseudonyms import SpellingResolver
from otoflow.data.site_manifest import SITE_MANIFEST_KEY, SiteManifest
from otoflow.data.sources import RejectedFile, Source
from otoflow.errors import OtoflowError
from otoflow.features.extraction import warm_feature_cache
from otoflow.features.gpu_extraction import FeatureRequest, cache_features_on_gpu
from otoflow.federation.client.held_ids import EntriesByImage, apply_aliases, hold_back_units
from otoflow.federation.client.identifiers import compute_identifiers
from otoflow.federation.protocol.policy import SitePolicy
from otoflow.grouping import split_registry as central
from otoflow.ingestion.image_import import ImportedImages, merge_copies
from otoflow.ingestion.ingest import INGESTION_LOCK
from otoflow.ingestion.source_import import LoadedLabels, import_sources, load_source_labels
from otoflow.labels.loader import Entry
from otoflow.networks.devices import use_gpus
from otoflow.storage.store import Store, open_store
from otoflow.training.gpu_allocation import count_extraction_gpus


@dataclass(frozen=True)
class SiteIngestionResult:
    """Exact counts and file names, for the site's administrator only."""

    image_count: int
    unit_count: int
    splits: dict[str, int]
    rejected: list[RejectedFile]
    audit_uri: str
    """The URI of the audit page, in the site's store."""
    label_notes: list[str]
    held_id_count: int
    shared_image_count: int
    """The number of images that are enrolled under more than one patient id."""


def ingest_site(policy: SitePolicy, recipe: Recipe | None = None, gpus: int = 0) -> SiteIngestionResult:
    """Update the site's manifest from its source, and cache the features that `recipe` requires.

    If `gpus` is not 0, one GPU computes those features.
    """
    store = open_store(policy.store)
    with store.lock(INGESTION_LOCK):  # A concurrent ingestion must not partly undo a patient's erasure.
        return _ingest_into_store(store, policy, recipe or Recipe.load("default"), gpus)


def _ingest_into_store(store: Store, policy: SitePolicy, recipe: Recipe, gpus: int) -> SiteIngestionResult:
    ledger, taxonomy = policy.open_ledger(), policy.load_taxonomy()
    source = Source.open(policy.source)
    declared = (*policy.not_assessed, *source.declaration.not_assessed)
    not_assessed = sorted(
        {taxonomy.resolve_label(name, f"site {policy.name}: not_assessed") for name in declared}
    )
    declared_labels = {
        taxonomy.resolve_label(name, f"site {policy.name}: declared_labels")
        for name in policy.declared_labels
    }
    labels = read_labels(policy, source)
    imported = import_sources(store, labels)
    files, rejected = imported.images.files, imported.rejected
    if not files:
        raise OtoflowError(
            f"site {policy.name} has no usable image; {rejected[0].path}: {rejected[0].reason}"
        )

    with store.lock("roster"):
        previous = SiteManifest.read(store)
        groups = dict(previous.groups) if previous else {}
        splits = dict(previous.splits) if previous else {}
        owners = dict(previous.owners) if previous else {}
        if previous and previous.unit != policy.privacy_unit and ledger.get_spent_cost():
            raise OtoflowError(
                f"site {policy.name} has spent privacy with privacy_unit: {previous.unit}, and that ε does "
                f"not hold for another unit; set it back to {previous.unit}"
            )
        if policy.privacy_unit == "group":
            groups |= _infer_groups(store, ledger.key, imported.images, groups)
            files_by_unit = _group_files_by_inferred_group(files, groups, rejected)
        else:
            files_by_unit = _group_files_by_patient(policy, ledger.key, files, rejected)
        files_by_unit = apply_aliases(files_by_unit, ledger.get_aliases())
        held = hold_back_units(store, ledger, files_by_unit, rejected)
        _assign_splits(policy, ledger.key, files_by_unit, splits, owners, rejected)
        images_by_unit = {
            unit: _merge_unit_images(unit_files, ledger.key, not_assessed)
            for unit, unit_files in sorted(files_by_unit.items())
            if unit_files
        }
        manifest = SiteManifest(
            unit=policy.privacy_unit,
            taxonomy=taxonomy.compute_fingerprint(),
            not_assessed=tuple(not_assessed),
            synthetic=imported.images.synthetic,
            pictures=images_by_unit,
            splits=splits,
            owners=owners,
            groups=groups,
            held=held,
            declared_labels=tuple(sorted(declared_labels.difference(not_assessed))),
            cached_features=(recipe.encoder, recipe.augmentation) if recipe.encoder.pretrained else None,
        )
        ledger.enrol_units(
            {unit: [labelled.image for labelled in images_by_unit[unit]] for unit in images_by_unit}
        )
        if policy.replicate_ledger:
            identifiers = compute_identifiers(
                store, policy.name, {unit: files_by_unit[unit] for unit in images_by_unit}
            )
            # Generated images show no patient, so a demo's home opens without its state directory.
            ledger.add_identifiers(identifiers, requires_replica=not imported.images.synthetic)
        store.write(SITE_MANIFEST_KEY, manifest.to_json())

    units = {labelled.image: unit for unit in images_by_unit for labelled in images_by_unit[unit]}
    if recipe.encoder.pretrained:
        _cache_features(store, recipe, {image: manifest.splits[unit] for image, unit in units.items()}, gpus)
    _, page_key = imported.write_audit(
        "site", taxonomy, _create_samples(store, files, units, manifest.splits)
    )
    owner_counts = Counter(labelled.image for unit in images_by_unit for labelled in images_by_unit[unit])
    return SiteIngestionResult(
        image_count=len(units),
        unit_count=len(images_by_unit),
        splits=dict(Counter(manifest.splits[unit] for unit in images_by_unit)),
        rejected=rejected,
        audit_uri=f"{store.uri}/{page_key}",
        label_notes=labels.notes,
        held_id_count=len(held),
        shared_image_count=sum(count > 1 for count in owner_counts.values()),
    )


def _create_samples(
    store: Store, files: EntriesByImage, units: Mapping[str, str], splits: Mapping[str, Split]
) -> list[Sample]:
    """Return the samples to audit, given each image's unit. Copies are merged across units."""
    key = get_or_create_pseudonym_key(store)
    return [
        Sample(**vars(merge_copies(image, files[image], key)), group=unit, split=splits[unit])
        for image, unit in sorted(units.items())
    ]


def merge_held_ids(policy: SitePolicy, patient_ids: Sequence[str] | None) -> int:
    """Merge held-back `patient_ids`, or all if None, into their earlier ids. Return how many were merged.

    Their images join the earlier id's unit, with its cohort and split, at the next enrolment.
    """
    ledger, manifest = policy.open_ledger(), SiteManifest.read(open_store(policy.store))
    held = manifest.held if manifest else {}
    if patient_ids is not None:
        normalized = {patient_id: normalize_patient_id(patient_id) for patient_id in patient_ids}
        spellings = SpellingResolver(ledger.key, held.keys()).resolve_all(normalized.values())
        units = {
            text: compute_pseudonym(ledger.key, spellings.get(normalized[text], "")) for text in patient_ids
        }
        unknown_ids = [patient_id for patient_id, unit in units.items() if unit not in held]
        if unknown_ids:
            raise OtoflowError(
                f"site {policy.name} is not holding back {', '.join(unknown_ids)}, so nothing was merged; "
                f"{policy.ledger.with_name('set-aside.txt')} lists the files of the ids that it holds"
            )
        held = {unit: held[unit] for unit in units.values()}
    if held:
        ledger.add_aliases(held)
    return len(held)


def read_labels(policy: SitePolicy, source: Source) -> LoadedLabels:
    """Return the labelled files, the rejected files and notes. A bad row affects only its own patient."""
    return load_source_labels(
        [source],
        policy.labels,
        policy.load_taxonomy(),
        policy.load_mapping(),
        policy.rater,
        isolate_patients=True,
    )


def _cache_features(store: Store, recipe: Recipe, splits: Mapping[str, Split], gpus: int) -> None:
    images_by_augmentation: dict[Augmentation, list[str]] = defaultdict(list)
    for image, split in splits.items():
        images_by_augmentation[Augmentation(views=0) if split == "test" else recipe.augmentation].append(
            image
        )
    for augmentation, images in images_by_augmentation.items():
        request = FeatureRequest(images, recipe.encoder, augmentation)
        if count_extraction_gpus(store, [request], gpus):
            with use_gpus(1):
                cache_features_on_gpu(store, request, "Encoding images on a GPU")
        warm_feature_cache(store, images, recipe.encoder, augmentation)  # Those that no GPU has cached.


def compute_split(key: bytes, unit: str, policy: SitePolicy) -> Split:
    """Return the split of a new `unit`, from its keyed hash and the policy's split fractions."""
    quantile = int.from_bytes(hmac.digest(key, f"split:{unit}".encode(), "sha256")[:8]) / 2**64
    if quantile < policy.test_share:
        return "test"
    return "validation" if quantile < policy.test_share + policy.validation_share else "train"


def _assign_splits(
    policy: SitePolicy,
    key: bytes,
    units: Mapping[str, EntriesByImage],
    splits: dict[str, Split],
    owners: dict[str, str],
    rejected: list[RejectedFile],
) -> None:
    """Add the new `units` to `splits` and their images to `owners`.

    A patient whose id has changed keeps their split. A run charges training and test units once between
    them, so an image that would move into or out of the test split is rejected.
    """
    for unit, files in sorted(units.items()):
        previous_units = {image: owners.get(compute_pseudonym(key, image), unit) for image in files}
        inherited_splits = {
            image: splits[owner] for image, owner in previous_units.items() if owner not in units
        }
        default_split = next(iter(inherited_splits.values()), compute_split(key, unit, policy))
        split = splits.setdefault(unit, default_split)
        for image, owner in previous_units.items():
            if (inherited_splits.get(image, split) == "test") != (split == "test"):
                reason = "under its earlier patient id it was on the other side of the test split"
                rejected += [_reject_entry(entry, reason) for entry in files.pop(image)]
            elif owner == unit or image in inherited_splits:
                owners[compute_pseudonym(key, image)] = unit


def _group_files_by_patient(
    policy: SitePolicy, key: bytes, files: EntriesByImage, rejected: list[RejectedFile]
) -> dict[str, EntriesByImage]:
    units: dict[str, EntriesByImage] = defaultdict(lambda: defaultdict(list))
    for image, entries in files.items():
        for entry in entries:
            if entry.patient:
                units[compute_pseudonym(key, entry.patient)][image].append(entry)
            else:
                rejected.append(_reject_entry(entry, "it has no patient id"))
    if not units:
        raise OtoflowError(
            f"site {policy.name} has no patient ids, so it cannot protect patients; add a patient column to "
            "its label file, or accept inferred groups as the unit with privacy_unit: group "
            "(--privacy-unit group)"
        )
    return units


def _infer_groups(
    store: Store, key: bytes, images: ImportedImages, frozen: Mapping[str, str]
) -> dict[str, str]:
    """Return a unit for each new image: that of the known images in its group, or else a new one."""
    samples, _ = central.register_images(
        store, [merge_copies(image, copies, key) for image, copies in images.files.items()], images.clips
    )
    units_by_group = {sample.group: frozen[sample.image] for sample in samples if sample.image in frozen}
    return {
        sample.image: units_by_group.get(sample.group) or compute_pseudonym(key, f"group:{sample.group}")
        for sample in samples
        if sample.image not in frozen
    }


def _group_files_by_inferred_group(
    files: EntriesByImage, groups: Mapping[str, str], rejected: list[RejectedFile]
) -> dict[str, EntriesByImage]:
    units: dict[str, EntriesByImage] = defaultdict(dict)
    for image, entries in files.items():
        if image in groups:
            units[groups[image]][image] = entries
        else:
            rejected += [
                _reject_entry(entry, "it would join groups that are enrolled apart") for entry in entries
            ]
    return units


def _merge_unit_images(
    files: EntriesByImage, key: bytes, not_assessed: Sequence[str]
) -> tuple[LabelledImage, ...]:
    """Return one unit's labelled images, with the labels in `not_assessed` masked."""
    return tuple(
        _mask_labels(merge_copies(image, copies, key), not_assessed) for image, copies in files.items()
    )


def _mask_labels(image: LabelledImage, not_assessed: Sequence[str]) -> LabelledImage:
    return image.replace(
        present=tuple(label for label in image.present if label not in not_assessed),
        not_assessed=tuple(sorted({*image.not_assessed, *not_assessed})),
    )


def _reject_entry(entry: Entry, reason: str) -> RejectedFile:
    return entry.source.create_rejection(entry.path, reason)
