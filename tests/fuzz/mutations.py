"""Mutation-based fuzzing: a mutated valid input reaches more of a parser than random bytes do.

The tests are seeded. For a longer search: OTOFLOW_FUZZ_TIMES=50 pytest tests/fuzz
With `-rP`, pytest shows each test's acceptance rate. Its minimum is at most half of the measured rate.
"""

import copy
import functools
import inspect
import io
import json
import math
import os
import zipfile
from contextlib import contextmanager
from random import Random

import yaml

from otoflow.errors import OtoflowError, convert_to_otoflow_errors

EXAMPLE_MULTIPLIER = int(os.environ.get("OTOFLOW_FUZZ_TIMES", "1"))

TEXTS = [
    "",
    " ",
    "\0",
    "\ud800",
    "²",
    "İß",
    "👂",
    "a\nb",
    "../..",
    "/",
    "~nobody-here/x",
    "s3://",
    "http://[/a",
]
TEXTS += ["normal", "ignore", "image", "labels", "?", "-1", "1e999", "%s{0}", "9" * 5000, "a" * 300]
NUMBERS = [0, 1, -1, 2, 0.5, 1e-320, 1e308, 2**31, 2**63, 10**30, 10**400, math.inf, math.nan]
VALUES = [None, True, False, [], {}, [[]], [None], [0], [""], {"": None}, {"a": {"b": []}}, *TEXTS, *NUMBERS]
BYTE_TOKENS = [bytes([byte]) for byte in b"\0\xff\x80\r\n\t ,;|\"'\\:=-+?[]{}&*!#<>"]
BYTE_TOKENS += [
    b"\xff" * 4,
    b"\0" * 4,
    b"\xff\xff\xff\x7f",
    b"\xef\xbb\xbf",
    b"\r\n\r\n",
    b"9" * 5000,
    b"[" * 1200,
]
BYTE_TOKENS += [
    b'"\\ud800"',
    b"1e999",
    b"NaN",
    b"2027-13-45",
    b"0x_",
    b"<<: ",
    b"? [a]: ",
    b"&a [*a]",
    b"\n---\n",
]
BYTE_TOKENS += [
    b"!!int ",
    b"!!bool ",
    b"!!float ",
    b"!!timestamp ",
    b"!!binary ",
    b"!!set ",
    b"!!python/name:os.sep ",
]


class AcceptanceCounter:
    """Counts the mutated inputs that the code under test accepted."""

    def __init__(self):
        self.count = 0

    def record(self, is_accepted=True):
        self.count += bool(is_accepted)


def repeat_with_seeds(example_count, *, min_acceptance_rate):
    """Return a decorator that runs a test once for each seed in `range(example_count)`.

    The test receives a seeded `random` generator and an `acceptance` counter. It fails if the fraction of
    accepted inputs is below `min_acceptance_rate`, so code that refuses every input cannot pass.
    """
    seeds = range(example_count * EXAMPLE_MULTIPLIER)

    def decorate_test(test):
        @functools.wraps(test)
        def run_examples(**fixtures):
            acceptance = AcceptanceCounter()
            for seed in seeds:
                try:
                    test(random=Random(seed), acceptance=acceptance, **fixtures)
                except Exception as error:
                    error.add_note(f"Fuzzing seed: {seed}")
                    raise
            print(f"Accepted {acceptance.count} of {len(seeds)} inputs")
            assert acceptance.count / len(seeds) >= min_acceptance_rate, (
                f"{acceptance.count} of {len(seeds)} inputs were accepted; {min_acceptance_rate=}"
            )

        # pytest reads the names of fixtures from the signature.
        parameters = dict(inspect.signature(test).parameters)
        del parameters["random"], parameters["acceptance"]
        run_examples.__signature__ = inspect.Signature(list(parameters.values()))
        return run_examples

    return decorate_test


@contextmanager
def allow_user_error(input_name=""):
    """Suppress an OtoflowError whose message contains `input_name`. Any other exception fails the test."""
    try:
        with convert_to_otoflow_errors():
            yield
    except OtoflowError as error:
        assert not str(error).startswith("[Errno") and str(error).strip() and input_name in str(error)


def mutate_bytes(random, data):
    """Return `data` with up to four insertions, replacements, deletions or truncations."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 4])):
        offset = random.randint(0, min(len(data), random.choice([200, 800, len(data), len(data)])))
        copy_offset = random.randint(0, len(data))
        token = random.choice([random.choice(BYTE_TOKENS), random.choice(BYTE_TOKENS), random.randbytes(1)])
        token = random.choice([token, token, token, data[copy_offset : copy_offset + 30], b""])
        replaced_length = random.choice([0, len(token), len(token), 1, 7, len(data) * (not token)])
        data[offset : offset + replaced_length] = token
    return bytes(data)


def mutate_values(random, values):
    """Return a copy of nested lists and dicts with a few members deleted, renamed or replaced."""
    root = [copy.deepcopy(values)]
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        parent, key = root, 0
        while isinstance(child := parent[key], dict | list) and child and random.random() < 0.93:
            parent = child
            key = random.choice(list(child) if isinstance(child, dict) else range(len(child)))
        same_type_values = {str: TEXTS, int: NUMBERS, float: NUMBERS}.get(type(child), VALUES)
        if parent is root or random.random() < 0.8:
            parent[key] = copy.deepcopy(random.choice(random.choice([same_type_values, VALUES])))
        else:
            del parent[key]
            if isinstance(parent, dict) and random.random() < 0.5:
                parent[random.choice(TEXTS)] = child
    return root[0]


def mutate_json(random, values):
    return _mutate_document(random, values, json.dumps)


def mutate_yaml(random, values):
    return _mutate_document(random, values, yaml.safe_dump)


def _mutate_document(random, values, serialize):
    if random.random() < 0.7:
        return serialize(mutate_values(random, values)).encode()
    return mutate_bytes(random, serialize(values).encode())


def create_zip(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()
