"""How much a random split overestimates accuracy, by training on the ears that it tests on."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from otoflow.config.recipe import Recipe
from otoflow.storage.store import Store
from otoflow.study import plots
from otoflow.study.arm_metrics import STUDY_METRIC_NAMES, Arm
from otoflow.study.cohort import StudyCohort
from otoflow.study.designs.design import Design, TrialGrid
from otoflow.study.page import (
    StudySection,
    StudyTable,
    TableValue,
    create_findings_section,
    create_overview_table,
)
from otoflow.study.splits import compute_leaked_fraction

GROUPED_ARM = "Grouped"


class LeakageDesign(Design):
    NAME: ClassVar[str] = "leakage"
    TITLE: ClassVar[str] = "Leakage"

    def create_grid(self, store: Store, cohort: StudyCohort, recipe: Recipe) -> TrialGrid:
        units = {GROUPED_ARM: "group", "Random": "picture"}
        if cohort.copies:
            units["Random, copies kept"] = "file"
        arms = {
            name: tuple(
                trial.replace(split=trial.split.replace(unit=unit))
                for trial in self.create_fold_trials(recipe)
            )
            for name, unit in units.items()
        }
        note = "Every image is a group of its own, so the grouped split is a random one too."
        return TrialGrid(arms=arms, notes=(note,) if cohort.groups == len(cohort.samples) else ())

    def create_sections(
        self, cohort: StudyCohort, grid: TrialGrid, arms: Mapping[str, Arm]
    ) -> list[StudySection]:
        grouped = arms[GROUPED_ARM]
        primary_metric = grouped.scorer.primary_metrics[0]
        leaked_fractions = [
            np.mean(
                [
                    compute_leaked_fraction(trial.split.split_cohort(cohort), cohort.samples)
                    for trial in trials
                ]
            )
            for trials in grid.arms.values()
        ]
        columns: dict[str, Sequence[TableValue]] = {
            f"{STUDY_METRIC_NAMES[primary_metric]} less grouped": [
                None if arm is grouped else arm.estimate_difference(grouped, primary_metric)
                for arm in arms.values()
            ],
            "Test ears seen in training": [f"{fraction:.0%}" for fraction in leaked_fractions],
        }
        estimates_by_hospital = {
            hospital: {
                name: arm.select_hospital(hospital).overall_metrics.get(primary_metric)
                for name, arm in arms.items()
            }
            for hospital in cohort.hospitals
        }
        labelled_estimates = {
            f"{site}: {name.lower()}": estimate
            for site, estimates in estimates_by_hospital.items()
            for name, estimate in estimates.items()
        }
        return [
            StudySection(
                "The same model under each split",
                "Grouped keeps a patient, or else the frames of one ear, together: it is the only unbiased "
                "estimate here. Random splits the distinct images. If some files are duplicates, a third "
                "split assigns the files themselves.",
                [create_overview_table(arms, "Split", columns)],
                plots.plot_ranking(arms, primary_metric)
                | plots.plot_intervals("By hospital", labelled_estimates, STUDY_METRIC_NAMES[primary_metric]),
            ),
            StudySection(
                "By hospital",
                tables=[
                    StudyTable(
                        [STUDY_METRIC_NAMES[primary_metric], *arms],
                        [[site, *estimates.values()] for site, estimates in estimates_by_hospital.items()],
                    )
                ],
            ),
            create_findings_section(arms),
        ]
