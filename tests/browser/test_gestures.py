"""Seeded random gestures. $DECODEKIT_GESTURES, as in "7,500", sets another seed and count."""

import os

from gestures import CELL, GESTURES, Visitor

SEED, COUNT = map(int, os.environ.get("DECODEKIT_GESTURES", "0,90").split(","))


def test_random_gestures_give_what_a_plain_model_and_generate_do(notebook):
    lab = notebook("gestures.ipynb", [CELL]).run_all()
    Visitor(lab, SEED).visit(COUNT, GESTURES)
    assert lab.problems == []
    lab.page.close()
