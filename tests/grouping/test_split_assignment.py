import math
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from otoflow.data.dataset import LabelledImage
from otoflow.grouping import nearest_neighbors
from otoflow.grouping.split_assignment import SimilarityLink, SplitAssignment, assign_splits

IMAGES = "abcdefghijkl"


def create_image(image, *patients):
    return LabelledImage(image=image, source="s", present=("normal",), patients=patients)


def create_links(images, known, similar_pairs, max_group_size=math.inf):
    image_ids = {labelled.image for labelled in images}
    new_ids, all_ids = image_ids - set(known), image_ids | set(known)
    pairs = [*similar_pairs, *(pair[::-1] for pair in similar_pairs)]
    return [
        SimilarityLink(a, b, max_group_size) for a, b in pairs if a != b and a in new_ids and b in all_ids
    ]


@settings(max_examples=300)
@given(
    st.dictionaries(st.sampled_from(IMAGES), st.sampled_from(["train", "validation", "test"])),
    st.lists(st.dictionaries(st.sampled_from(IMAGES), st.sampled_from(["", "", "p", "q", "r"])), max_size=4),
    st.lists(st.tuples(st.sampled_from(IMAGES), st.sampled_from(IMAGES)), max_size=12),
)
def test_groups_are_connected_components_and_splits_never_change(initial_splits, batches, similar_pairs):
    known, edges = (
        {image: SplitAssignment(group=image, split=split) for image, split in initial_splits.items()},
        [],
    )
    for batch in batches:
        images = [create_image(image, *filter(None, [patient])) for image, patient in batch.items()]
        links = create_links(images, known, similar_pairs)
        assignments, rejected = assign_splits(images, known, links)

        assert set(assignments) == set(known) | (set(batch) - rejected)
        assert all(assignments[image].split == assignment.split for image, assignment in known.items())
        group_splits = {(assignment.group, assignment.split) for assignment in assignments.values()}
        assert len(group_splits) == len({assignment.group for assignment in assignments.values()})
        # A rejected image adds no edge: the groups are the connected components of the other images.
        edges += [(a, b) for a, b, _ in links if not rejected & {a, b} or (a not in rejected and b in known)]
        edges += [
            (a, b)
            for a in assignments
            for b in assignments
            if set(assignments[a].patients) & set(assignments[b].patients)
        ]
        rows, columns = ([IMAGES.index(tie[side]) for tie in edges] for side in (0, 1))
        _, component = connected_components(coo_array((np.ones(len(edges)), (rows, columns)), (12, 12)))
        for a in assignments:
            for b in assignments:
                assert (assignments[a].group == assignments[b].group) == (
                    component[IMAGES.index(a)] == component[IMAGES.index(b)]
                )
        for image in rejected:
            related = {image, *(b for a, b, _ in links if a == image)}
            related |= {
                other for other, assignment in assignments.items() if batch[image] in assignment.patients
            }
            assert len({assignments[other].split for other in related if other in assignments}) > 1
        assert assign_splits(images[::-1], assignments, create_links(images, assignments, similar_pairs)) == (
            assignments,
            rejected,
        )
        known = assignments


def test_late_patient_ids_that_span_splits_keep_the_images_that_were_trained_on():
    known = {"a": SplitAssignment(group="a", split="test"), "b": SplitAssignment(group="b", split="train")}
    assignments, rejected = assign_splits([create_image("a", "p"), create_image("b", "p")], known, [])
    assert rejected == {"a"} and assignments["a"] == known["a"]


def test_similarity_respects_the_size_limit_but_a_single_frame_joins_its_group():
    images, chain = list(map(create_image, IMAGES)), list(pairwise(IMAGES))
    assignments, _ = assign_splits(images, {}, create_links(images, {}, chain, max_group_size=4))
    assert sorted(Counter(item.group for item in assignments.values()).values()) == [4, 4, 4]
    later, _ = assign_splits([create_image("z")], assignments, [SimilarityLink("z", "a", 4)])
    assert later["z"] == later["a"]


def test_each_label_is_split_80_10_10():
    images = [
        LabelledImage(image=f"{n:03}", source="s", present=("rare" if n < 20 else "usual",))
        for n in range(220)
    ]
    assignments, _ = assign_splits(images[::2], {}, [])
    assignments, _ = assign_splits(images, assignments, [])
    counts = defaultdict(Counter)
    for item in images:
        counts[item.present[0]][assignments[item.image].split] += 1
    assert counts["rare"] == {"train": 16, "validation": 2, "test": 2}
    assert counts["usual"] == {"train": 160, "validation": 20, "test": 20}


@pytest.mark.parametrize("exact_up_to, recall", [(4096, 1), (0, 0.97)])
def test_neighbours_agree_with_brute_force_search(monkeypatch, exact_up_to, recall):
    monkeypatch.setattr(nearest_neighbors, "MAX_EXACT_SEARCH_SIZE", exact_up_to)
    monkeypatch.setattr(nearest_neighbors, "CELL_SIZE", 16)
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(300, 64)).repeat(5, 0) + 0.6 * rng.normal(size=(1500, 64))
    vectors[:7] = 0
    vectors = nearest_neighbors.normalise_rows_in_place(vectors.astype(np.float32))
    cosines = vectors @ vectors.T - 2 * np.eye(1500)
    expected = {(i, j) for i in range(0, 1500, 2) for j in np.argsort(-cosines[i])[:3] if cosines[i, j] > 0.6}
    first, second, cosine = nearest_neighbors.find_nearest_neighbors(vectors, np.arange(0, 1500, 2), 0.6, 3)
    assert len(expected & set(zip(first, second, strict=True))) >= recall * len(expected)
    assert np.allclose(cosine, cosines[first, second], atol=1e-5) and np.bincount(first).max() == 3
