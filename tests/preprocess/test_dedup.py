"""--dedup keeps the first of each set of copies, and nothing else is lost."""

import gc
import json
import random

import numpy as np
import pytest
from support.corpora import jaccard, lines_of, pieces, prose

from tinyds import UserError
from tinyds.preprocess.curation import copy_counter, duplicates, letters, minhash, scan
from tinyds.preprocess.readers import text


@pytest.fixture
def small_spills(monkeypatch):
    monkeypatch.setattr(scan, "SPILL_DOCUMENTS", 37)
    monkeypatch.setattr(duplicates, "KEYS_AT_ONCE", 500)
    monkeypatch.setattr(letters, "WINDOW_CHARACTERS", 3000)


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_the_first_copy_is_kept_across_files_formats_and_spills(dedup, pack, write, small_spills):
    rng = random.Random(0)
    distinct = [prose(rng) for _ in range(150)]
    texts = rng.choices(distinct, k=400)
    sources = [write("a.jsonl", texts[:150]), write("b.txt", "\n<|endoftext|>\n".join(texts[150:300])), texts[300:]]
    packed = pack(*sources, dedup=dedup)
    assert packed.texts() == list(dict.fromkeys(texts))
    assert packed.manifest["removed"] == {"duplicate": 400 - len(set(texts))}
    assert not list(packed.path.glob(".prep-work"))


def test_a_spills_signatures_are_freed_without_waiting_for_the_collector(pack, small_spills):
    gc.collect()
    gc.disable()
    try:
        pack([f"document {number}" for number in range(100)], dedup="near")
        assert not [each for each in gc.get_objects() if type(each) is minhash.MinHasher]
    finally:
        gc.enable()


def edited(kind, rng, original, low, high):
    """Replace pieces of a document until its similarity to the original has fallen to between the bounds."""
    while True:
        copy = list(original)
        while (similarity := jaccard(kind, "".join(original), "".join(copy))) >= high:
            for _ in range(1 + int((similarity - high) * len(copy) / 12)):
                copy[rng.randrange(len(copy))] = pieces(kind, rng, 1)[0]
        if similarity >= low:
            return "".join(copy)


@pytest.mark.parametrize("kind", ["english", "japanese", "code"])
def test_near_copies_go_at_a_similarity_of_09_and_stay_below_05(kind, pack):
    rng = random.Random(1)
    originals = [pieces(kind, rng, rng.randint(150, 250) // (2 if kind == "code" else 1)) for _ in range(200)]
    near = [edited(kind, rng, each, 0.89, 0.92) for each in originals]
    far = [edited(kind, rng, each, 0.42, 0.5) for each in originals]
    kept = set(pack([*map("".join, originals), *near, *far], dedup="near").texts())
    assert kept >= {*map("".join, originals), *far}
    assert len(kept.intersection(near)) <= 2


def test_pages_that_share_a_frame_and_short_texts_that_differ_are_kept(pack):
    rng = random.Random(2)
    frame = prose(rng, 130)
    texts = [f"{frame} {prose(rng, 70)}" for _ in range(500)]
    assert 0.45 < jaccard("english", *texts[:2]) < 0.5
    texts += [*map(str, range(2000)), "2 + 3", "2 * 3", "***", "+++", "🙂", "🙁"]
    assert pack(texts, dedup="near").texts() == texts


def test_case_and_spacing_make_a_near_copy_and_no_exact_one(pack):
    original = prose(random.Random(3))
    texts = [original, original.upper(), original.replace(" ", "\u00a0\n"), f" {original}"]
    assert pack(texts, dedup="exact").texts() == texts
    assert pack(texts, dedup="near").manifest["removed"] == {"near_duplicate": 3}


def test_a_long_document_is_compared_whole_however_it_is_read(pack, write, monkeypatch, small_spills):
    monkeypatch.setattr(text, "PART_LENGTH", 4000)
    rng = random.Random(4)
    start, ending, another = (prose(rng, 2500) for _ in range(3))
    texts = [start + ending, start + another, start + ending, start + ending + " The end."]
    sources = [write("a.txt", texts[0]), write("b.txt", texts[1]), write("c.jsonl", texts[2:])]
    packed = pack(*sources, dedup="near")
    assert packed.texts() == texts[:2] and packed.manifest["removed"] == {"duplicate": 1, "near_duplicate": 1}


def test_a_held_out_source_stays_whole_and_its_near_copies_leave_training(pack):
    rng = random.Random(5)
    first, second = prose(rng, 200), prose(rng, 200)
    packed = pack([first + " More.", second], validation=[first, first], dedup="near")
    assert packed.texts() == [second] and packed.texts("validation") == [first, first]


def exchange(question, answer, system=None, **turn):
    opening = [{"role": "system", "content": system}] if system else []
    return {
        "messages": [*opening, {"role": "user", "content": question}, {"role": "assistant", "content": answer} | turn]
    }


def test_conversations_that_share_a_long_part_are_no_copies(pack):
    rng = random.Random(6)
    long = prose(rng, 100)
    distinct = [
        *(exchange(prose(rng, 4), "Yes.", system=long) for _ in range(5)),
        *(exchange("Is that spam?", "No.", system=prose(rng, 100)) for _ in range(5)),
        *(exchange(long, prose(rng, 3)) for _ in range(5)),
        *(exchange("Think.", "Done.", reasoning_content=prose(rng, 9)) for _ in range(5)),
        exchange("Tell me.", long),
    ]
    copies = [distinct[0], {"prompt": "Tell me.", "completion": long}, exchange("Tell me.", long + " Bye.")]
    packed = pack(distinct + copies, chat=True, dedup="near", allow=["template-drops"])
    assert packed.splits["train"]["documents"] == len(distinct)
    assert packed.manifest["removed"] == {"duplicate": 2, "near_duplicate": 1}


def test_copies_are_found_among_many_answers_to_one_long_prompt(pack):
    rng = random.Random(9)
    prompt, answers = prose(rng, 300), [prose(rng, 5) for _ in range(20)]
    rows = [exchange(prompt, answer) for answer in (*answers, *map(str.upper, answers))]
    assert pack(rows, chat=True, dedup="near", block_size=4096).manifest["removed"] == {"near_duplicate": 20}


def test_pairs_are_copies_only_if_both_their_answers_are(pack):
    rng = random.Random(7)
    prompt, good, bad = prose(rng, 30), prose(rng, 70), prose(rng, 70)
    answers = [(good, bad), (bad, good), (good, "No."), (good, "Never."), (good, bad), (good + " Bye.", bad)]
    rows = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    packed = pack(rows, preferences=True, dedup="near", block_size=2048)
    assert packed.splits["train"]["documents"] == 4
    assert packed.manifest["removed"] == {"duplicate": 1, "near_duplicate": 1}


def test_rows_of_ids_are_compared_as_text_and_a_packed_stream_is_refused(pack, tmp_path):
    rng = random.Random(8)
    first, second = prose(rng, 100), prose(rng, 90)
    rows = [{"input_ids": list(each.encode())} for each in (first, second, first, second.upper())]
    assert pack(rows, dedup="near").texts() == [first, second]
    np.save(tmp_path / "ids.npy", np.array([*first.encode(), 256] * 2, np.uint16))
    with pytest.raises(UserError, match="packed already"):
        pack(tmp_path / "ids.npy", dedup="exact")


def test_the_first_file_of_a_source_decides_whether_its_rows_of_ids_are_documents(pack, write):
    def folder(name, *files):
        paths = [
            write(f"{name}/{number}.jsonl", lines_of({"input_ids": list(each.encode())} for each in texts))
            for number, texts in enumerate(files)
        ]
        return paths[0].parent

    uneven, even = ["a", "three", "of"], ["one", "two"]
    assert pack(folder("a", uneven, even), dedup="exact").texts() == uneven + even
    with pytest.raises(UserError, match="packed already"):
        pack(folder("b", [], even, uneven), dedup="exact")


def test_without_the_flag_the_summary_gives_the_share_of_copies(pack, capsys):
    pack([*map(str, range(700)), *["the same"] * 300])
    assert "29.9% of the documents (299 of 1,000) are exact duplicates" in capsys.readouterr().out


def test_past_its_memory_the_count_of_copies_is_an_estimate(monkeypatch):
    monkeypatch.setattr(copy_counter, "DISTINCT_HASHES", 10_000)
    keys = np.random.default_rng(0).integers(0, 2**64, 70_000, np.uint64).tolist()
    counter = copy_counter.CopyCounter()
    for key in keys + keys[:1] * 30_000:
        counter.add(key)
    assert not counter.is_exact and counter.copies == pytest.approx(30_000, abs=2000)


def test_inspect_shows_what_was_removed_with_its_file_and_line(pack, write, cli):
    rng = random.Random(9)
    first, second = prose(rng, 100), prose(rng, 100)
    lines = write("a.jsonl", [first, second])
    plain = write("b.txt", f"\n\nOne\nmore.\n<|endoftext|>\n\n{second}\n<|endoftext|>\n{first.upper()}\n")
    packed = pack(lines, plain, dedup="near")
    assert json.loads((packed.path / "prep.json").read_text())["examples"] == {
        "duplicate": [{"place": f"{plain}, line 7", "detail": f"is a copy of {lines}, line 2", "text": second[:200]}],
        "near_duplicate": [
            {"place": f"{plain}, line 9", "detail": f"is a copy of {lines}, line 1", "text": first.upper()[:200]}
        ],
    }
    assert f"{plain}, line 7 is a copy of {lines}, line 2\n  | {second[:200]}" in cli("inspect", packed.path)[1]
