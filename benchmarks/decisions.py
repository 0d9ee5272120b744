"""Rank-1, match and false-match rates of one gallery, through a server."""

from contextlib import suppress
from itertools import batched

from benchmarks.common import print_header, print_row
from standoff import InvalidArgumentError, StandoffError

TARGET_FPIRS = (0.01, 0.001)
_BATCH_SIZE = 8


def print_rate_header(title):
    print_header(
        title,
        "Subjects",
        "Probes",
        "Rank-1, %",
        "Matched at 1%, 0.1%",
        "Strangers",
        "Strangers matched at 1%, 0.1%",
    )


def report_rates(client, label, modality, photos, mated, non_mated):
    """Enroll `photos` by subject id, and print the rates of the (subject id, probe) pairs `mated`.

    A rejected photo or probe counts as a miss.
    """
    client.create_gallery(label, default_fpir=TARGET_FPIRS[0])
    for subject_id, images in photos.items():
        with suppress(InvalidArgumentError):
            client.enroll(label, subject_id, images, modality=modality)

    def search_rank1(probes):
        results = (
            result
            for batch in batched(probes, _BATCH_SIZE, strict=False)
            for result in client.identify_many(label, batch, modality=modality, top_k=1)
        )
        return [None if isinstance(item, StandoffError) else item.candidates[0] for item in results]

    def format_match_rates(candidates, search_count):
        probabilities = [item.false_match_probability for item in candidates if item]
        counts = (sum(p is not None and p <= fpir for p in probabilities) for fpir in TARGET_FPIRS)
        return ", ".join(f"{100 * count / search_count:.1f}" for count in counts)

    subject_ids, probes = zip(*mated, strict=True)
    correct = [
        candidate
        for subject_id, candidate in zip(subject_ids, search_rank1(probes), strict=True)
        if candidate and candidate.subject_id == subject_id
    ]
    print_row(
        label,
        client.get_gallery(label).subjects,
        len(mated),
        100 * len(correct) / len(mated),
        format_match_rates(correct, len(mated)),
        len(non_mated),
        format_match_rates(search_rank1(non_mated), len(non_mated)),
    )
