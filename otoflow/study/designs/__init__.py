"""The five study designs. Each defines its trials and the sections of its report."""

from otoflow.errors import OtoflowError
from otoflow.study.designs.backbones import BackboneDesign
from otoflow.study.designs.design import Design
from otoflow.study.designs.federation import FederationComparisonDesign
from otoflow.study.designs.leakage import LeakageDesign
from otoflow.study.designs.privacy import PrivacyDesign
from otoflow.study.designs.transfer import TransferDesign

DESIGNS: dict[str, type[Design]] = {
    design_class.NAME: design_class
    for design_class in (
        BackboneDesign,
        FederationComparisonDesign,
        PrivacyDesign,
        TransferDesign,
        LeakageDesign,
    )
}


def get_design(name: str) -> type[Design]:
    """Return the design called `name`, ignoring case and surrounding whitespace."""
    key = name.strip().lower()
    if key not in DESIGNS:
        raise OtoflowError(f'there is no study "{name}"; choose one of {", ".join(DESIGNS)}')
    return DESIGNS[key]
