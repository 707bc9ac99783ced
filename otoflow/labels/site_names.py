"""Detection of site names that are patient ids, as when a "Hospital ID" column was read as the site."""

import re
from collections import Counter
from collections.abc import Mapping

MAX_GROUPS_PER_PATIENT = 4
MAX_GROUPS_PER_LONG_ID = 8
MIN_LONG_ID_DIGITS = 5
MIN_LONG_ID_COUNT = 2
MIN_SHORT_ID_COUNT = 10


def find_patient_like_names(group_counts: Mapping[str, float]) -> set[str]:
    """Return the site names that are probably patient ids, given each site's number of groups.

    Names of one form are reported together, if at least half of them are small and the small ones are many:
    MIN_SHORT_ID_COUNT with at most MAX_GROUPS_PER_PATIENT groups, or with a long number and at most
    MAX_GROUPS_PER_LONG_ID groups; or MIN_LONG_ID_COUNT with a long number and the lower limit.
    """
    small = {name for name, count in group_counts.items() if count <= MAX_GROUPS_PER_PATIENT}
    long_ids = {name for name in group_counts if count_digits(name) >= MIN_LONG_ID_DIGITS}
    candidates = {name for name in small if count_digits(name)}
    candidates |= {name for name in long_ids if group_counts[name] <= MAX_GROUPS_PER_LONG_ID}
    # Names without digits count only if they are codes: single words of one length, for most sites.
    lengths = Counter(len(name) for name in small if name.isalnum())
    min_code_count = max(MIN_SHORT_ID_COUNT, len(group_counts) / 2)
    candidates |= {name for name in small if name.isalnum() and lengths[len(name)] >= min_code_count}
    if len(candidates) < MIN_SHORT_ID_COUNT:
        candidates = small & long_ids
    patterns = set(map(_get_pattern, candidates))
    names = {name for name in group_counts if _get_pattern(name) in patterns}
    return names if len(candidates) >= max(MIN_LONG_ID_COUNT, len(names) / 2) else set()


def count_digits(name: str) -> int:
    return sum(map(str.isdecimal, name))


def _get_pattern(name: str) -> str:
    return re.sub(r"\d+", "0", name.casefold())
