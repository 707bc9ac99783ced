"""Leave-one-hospital-out evaluation: a model's accuracy at a hospital that is absent from its training."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from otoflow.config.recipe import Recipe
from otoflow.data.dataset import build_target_matrix
from otoflow.errors import OtoflowError
from otoflow.model.evaluation_results import Estimate
from otoflow.storage.store import Store
from otoflow.study import plots
from otoflow.study.arm_metrics import Arm
from otoflow.study.cohort import StudyCohort
from otoflow.study.designs.design import Design, TrialGrid
from otoflow.study.page import StudySection, StudyTable, create_label_table
from otoflow.study.splits import HeldOutHospital
from otoflow.study.trials import StudyTrial

POOLED_ARM = "All hospitals"
_AUC_TITLES = {
    "normal_auc": "Normal against abnormal, AUC",
    "normal_auc_shared": "On shared labels only",
    "normal_auc_pooled": "With the hospital in training",
    "shared_macro_auc": "Shared labels, mean AUC",
}


class TransferDesign(Design):
    NAME: ClassVar[str] = "transfer"
    TITLE: ClassVar[str] = "Transfer between hospitals"

    def create_grid(self, store: Store, cohort: StudyCohort, recipe: Recipe) -> TrialGrid:
        if len(cohort.hospitals) < 2:
            raise OtoflowError(
                f"transfer leaves one hospital out, and all the images are from {cohort.hospitals[0]}; give "
                "two or more, as --site NAME=SOURCE or in the label file's site column"
            )
        arms = {}
        notes = []
        for hospital in cohort.hospitals:
            split = HeldOutHospital(hospital=hospital, seed=self.seed)
            if not self._find_shared_labels(cohort, hospital):
                hospital_labels = sorted(
                    {
                        label
                        for sample in cohort.samples
                        if sample.source == hospital
                        for label in sample.present
                    }
                )
                raise OtoflowError(
                    f"{hospital} shares no label that is learnable from the other hospitals (it has "
                    f"{', '.join(hospital_labels) or 'none'}); join equal names with --mapping, "
                    "or leave it out"
                )
            excluded_count = len(cohort.samples) - len(split.split_cohort(cohort).samples)
            if excluded_count:
                notes.append(
                    f"Not trained on for {hospital}: {excluded_count} images of patients or ears "
                    "that it has too."
                )
            arms[_format_held_out_arm_name(hospital)] = (StudyTrial(recipe=recipe, split=split),)
        if _find_normal_label(cohort) is None:
            notes.append("No label is called normal, so there is no AUC of normal against abnormal.")
        return TrialGrid(arms=arms | {POOLED_ARM: self.create_fold_trials(recipe)}, notes=tuple(notes))

    def _find_shared_labels(self, cohort: StudyCohort, hospital: str) -> list[str]:
        """Return the labels of `hospital` that are learnable from the other hospitals' training split."""
        dataset = HeldOutHospital(hospital=hospital, seed=self.seed).split_cohort(cohort)
        training_targets, test_targets = (
            build_target_matrix(dataset.get_split(name), cohort.labels) for name in ("train", "test")
        )
        is_learnable = (training_targets == 1).any(0) & (training_targets == 0).any(0)
        return np.array(cohort.labels)[is_learnable & (test_targets == 1).any(0)].tolist()

    def _compute_aucs(
        self, cohort: StudyCohort, arms: Mapping[str, Arm], hospital: str
    ) -> dict[str, Estimate | None]:
        arm = arms[_format_held_out_arm_name(hospital)]
        shared_labels = self._find_shared_labels(cohort, hospital)
        normal_label = _find_normal_label(cohort)
        has_unshared_label = (arm.targets[:, ~np.isin(cohort.labels, shared_labels)] == 1).any(1)
        shared_label_arm = arm.select_rows(~has_unshared_label)
        parts = (arm, shared_label_arm, arms[POOLED_ARM].select_hospital(hospital))
        aucs = [
            part.metrics_by_label.get(normal_label, {}).get("auroc")
            if normal_label in shared_labels
            else None
            for part in parts
        ]
        return dict(zip(_AUC_TITLES, [*aucs, arm.estimate_label_mean("auroc", shared_labels)], strict=True))

    def compute_results(self, cohort: StudyCohort, arms: Mapping[str, Arm]) -> dict[str, dict[str, float]]:
        return {
            _format_held_out_arm_name(hospital): {
                name: estimate.value
                for name, estimate in self._compute_aucs(cohort, arms, hospital).items()
                if estimate
            }
            for hospital in cohort.hospitals
        }

    def create_sections(
        self, cohort: StudyCohort, grid: TrialGrid, arms: Mapping[str, Arm]
    ) -> list[StudySection]:
        held_out_arms = {hospital: arms[_format_held_out_arm_name(hospital)] for hospital in cohort.hospitals}
        aucs = {hospital: self._compute_aucs(cohort, arms, hospital) for hospital in held_out_arms}
        auc_plots = plots.Plot()
        normal_label = _find_normal_label(cohort)
        if normal_label:
            compared_aucs = {
                f"{hospital}, {condition}": hospital_aucs[name]
                for hospital, hospital_aucs in aucs.items()
                for condition, name in (("held out", "normal_auc"), ("in training", "normal_auc_pooled"))
            }
            auc_plots = plots.plot_intervals("Normal against abnormal", compared_aucs, "AUC")
            auc_plots |= plots.plot_abnormal_roc(
                "ROC at each held-out hospital", held_out_arms, cohort.labels.index(normal_label)
            )
        rows = [
            [hospital, held_out_arms[hospital].image_count, *hospital_aucs.values()]
            for hospital, hospital_aucs in aucs.items()
        ]
        return [
            StudySection(
                "Each hospital held out",
                "The model is trained and calibrated at the other hospitals, and tested on every image of "
                "this one, diagnoses that it never saw included. Abnormal is whatever is not normal. "
                "For comparison, the hospital's test images in folds of all hospitals together.",
                [StudyTable(["Held out", "Images", *_AUC_TITLES.values()], rows)],
                auc_plots,
            ),
            *(
                StudySection(
                    f"Shared labels at {hospital}",
                    "With the thresholds of the other hospitals.",
                    [create_label_table(arm, labels=self._find_shared_labels(cohort, hospital))],
                    plots.plot_confusion_matrix(f"{hospital} held out: confusion", arm),
                )
                for hospital, arm in held_out_arms.items()
            ),
        ]


def _format_held_out_arm_name(hospital: str) -> str:
    return f"Held out: {hospital}"


def _find_normal_label(cohort: StudyCohort) -> str | None:
    finding = cohort.dataset.taxonomy.find_finding("normal")
    return finding.id if finding and finding.id in cohort.labels else None
