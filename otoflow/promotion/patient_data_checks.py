"""The gate's checks of the patient data in a version. They cannot be overridden."""

from mlflow.entities.model_registry import ModelVersion

from otoflow.data.withdrawals import ERASED_PATIENT_TAG, is_trained_on_erased_patient
from otoflow.errors import OtoflowError
from otoflow.model.adaptation import BASE_RUN_TAG, read_adaptations
from otoflow.model.directory import ModelDirectory
from otoflow.model.leaked_ids import describe_patient_id_leak
from otoflow.promotion.checks import Check, create_check
from otoflow.registry.direct_reader import RegistryUnavailableError
from otoflow.storage.store import open_store


def check_patient_data(version: ModelVersion, model: ModelDirectory) -> list[Check]:
    """Return a failed check for each problem, and nothing for a version that has none."""
    checks = []
    if _has_erased_patient(version, model):
        detail = "it was trained on a patient who has been erased; train again without them"
        checks.append(create_check("erased patient", False, detail, final=True))
    if leak := describe_patient_id_leak(model):
        checks.append(create_check("patient ids", False, leak, final=True))
    return checks


def _has_erased_patient(version: ModelVersion, model: ModelDirectory) -> bool:
    """Check the tag, which is all that a deployer has, and the store, which also covers later runs."""
    if version.tags.get(ERASED_PATIENT_TAG):
        return True
    names = [model.spec.dataset, version.run_id, version.tags.get(BASE_RUN_TAG)]
    datasets = [adaptation.dataset for adaptation in read_adaptations(model).values() if adaptation.dataset]
    try:
        return is_trained_on_erased_patient(open_store(), names, datasets)
    except (OSError, OtoflowError) as error:
        raise RegistryUnavailableError(
            f"the store's list of erased patients cannot be read: {error}"
        ) from error
