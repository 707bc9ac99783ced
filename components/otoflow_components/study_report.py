from kfp import dsl

from otoflow_components.definition import component


@component
def study_report(plan: str, report: dsl.Output[dsl.HTML], results: dsl.Output[dsl.Artifact]) -> str:
    """Write a finished study's report, and log it to MLflow.

    Args:
        plan: The plan's key in the store.
        report: Tables and plots.
        results: The figures as JSON.

    Returns:
        The study's run in MLflow.
    """
    import shutil
    import tempfile
    from pathlib import Path

    from otoflow.storage.store import open_store
    from otoflow.study.plan import Study
    from otoflow.study.report import REPORT_FILE, RESULTS_FILE, write_report
    from otoflow_components.task import log_task

    with log_task(), tempfile.TemporaryDirectory() as directory:
        store = open_store()
        report_files = write_report(store, Study.load(store, plan), Path(directory))
        shutil.copyfile(report_files.directory / REPORT_FILE, report.path)
        shutil.copyfile(report_files.directory / RESULTS_FILE, results.path)
        return report_files.run_id
