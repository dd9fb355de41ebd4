"""Scoring of multiple-choice answers and of verdicts on claims."""

import pytest

from experiments.scoring import score
from recontext.text.item import Item

CHOICES = "Who rang the bell?\nA. The baker\nB. Greta\nC. A ferryman\nD. Nobody"


def test_choice_accepts_any_gold_option():
    item = Item("id", "", CHOICES, ("B", "B. Greta", "C", "C. A ferryman"), kind="choice")
    assert [score(letter, item)["exact_match"] for letter in "ABCD"] == [0, 1, 1, 0]


def test_choice_matches_option_text_that_starts_like_letter():
    item = Item("id", "", "Who?\nA. C. S. Lewis\nB. 2.75\nC. 275", ("A", "B"), kind="choice")
    assert [score(output, item)["exact_match"] for output in ("C. S. Lewis", "2.75", "275")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("output", "letter"),
    [
        ("A", "A"),
        (" b.", "B"),
        ("**Answer:** (C)", "C"),
        ("A. The baker", "A"),
        ("B) Greta", "B"),
        ("D - nobody did", "D"),
        ("A is right", "A"),
        ("The answer is B.", "B"),
        ("Option A seems likely at first.\nSo the answer is: D", "D"),
        ("I think the answer is C", "C"),
        ("Answer:\nB", "B"),
        ("Greta", "B"),
        ("A ferryman", "C"),
        ("", None),
        ("the", None),
        ("A storm rang it", None),
        ("The answer is a mystery", None),
        ("E", None),
        ("A or B", None),
        ("B or C", None),
        ("A, B, C, D", None),
        ("A.M. bells", None),
        ("The answer is B. Option C is a distractor.", "B"),
        ("The correct answer is B) Greta, and choice D is not.", "B"),
        ("The answer is B. Answer C names the wrong man.", "B"),
        ("The answer is B, and C is wrong.", "B"),
        ("The answer is A since he woke first. Another possible answer is C.", "A"),
        ("The answer is option (B), not option C.", "B"),
        ("Option B is correct, while option C names a ferryman.", "B"),
        ("Option B, because option C names a ferryman.", "B"),
        ("Option A is wrong. That leaves option D.", "D"),
        ("A is incorrect. The answer is B.", "B"),
        ("A. The baker slept.\nB. Greta was there.\nSo the answer is B", "B"),
        ("The answer is A. No, the answer is C.", "C"),
        ("Answer: A\nOn reflection, my final answer is D.", "D"),
        ("B\n\nQuestion: Who left?\nAnswer: C", "B"),
        ("I choose B over option C.", "B"),
        ("She was in the tower.\n\n**B**", "B"),
        ("The answer is Greta.", "B"),
        ("<answer>B</answer>", "B"),
        ("B, I think", "B"),
        ("It is not A; it is B.", "B"),
        ("The answer is A. If anyone lied, it is C.", "A"),
        ("It is not B.", None),
        ("答案是B", "B"),
        ("正确答案为：C。", "C"),
        ("答案不是B", None),
        (r"$\boxed{B}$", "B"),
        (r"The final answer is $\boxed{B}$", "B"),
        (r"Answer: \boxed{\text{B}}", "B"),
        (r"Option A fails, so \(\boxed{\textbf{(C)}}\)", "C"),
        (r"\boxed{A}", "A"),
        (r"\boxed{\text{Greta}}", "B"),
        (r"The answer is $\mathbf{D}$.", "D"),
        (r"\boxed{B} or \boxed{C}", None),
        ("(B) or (C)", None),
        ("The answer is not B.", None),
        ("Option C is wrong.", None),
    ],
)
def test_choice_is_scored_by_letter(output, letter):
    for gold in "ABCD":
        scores = score(output, Item("id", "", CHOICES, (gold, f"{gold}. text"), kind="choice"))
        assert scores["exact_match"] == scores["substring_match"] == scores["f1"] == (gold == letter)


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        ("TRUE", "true"),
        (" False. It is true that he left, but not then.", "false"),
        ("It might be true.\nAnswer: **false**", "false"),
        ("<explanation>True in part.</explanation>\n<answer>FALSE</answer>", "false"),
        ("The claim is true.", "true"),
        (r"It is true that he left, but later: $\boxed{\text{False}}$", "false"),
        ("The claim is not true.", "false"),
        ("", None),
        ("True or false? Hard to say.", None),
        ("It is partly true and partly false.", None),
        ("He construed it as falsehood.", None),
    ],
)
def test_claim_is_scored_by_verdict(output, verdict):
    for gold in ("true", "false"):
        assert score(output, Item("id", "", "A claim.", (gold,), kind="claim"))["exact_match"] == (gold == verdict)


@pytest.mark.parametrize(
    ("output", "letter", "expected"),
    [
        ("B", "B", 1),
        ("Answer: Answer: b.", "B", 1),
        ("I would say b. GRETA did", "B", 1),
        ("A. The baker or B. Greta", "B", 1),
        ("", "A", 1),
        ("The answer is B", "B", 0),
        ("Greta", "B", 0),
        ("B, since she woke", "B", 0),
        ("Well\nB", "B", 0),
    ],
)
def test_choice_follows_helmet_rule(output, letter, expected):
    option = next(line for line in CHOICES.splitlines() if line.startswith(letter))
    scores = score(output, Item("id", "", CHOICES, (letter, option), kind="choice"), "helmet")
    assert scores["exact_match"] == scores["substring_match"] == expected


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        ("True in part. <ANSWER>\nFalse </ANSWER> <answer>true</answer>", "false"),
        ("<answer>True.</answer>", None),
        ("The claim is not true.", "true"),
        ("He construed it so.", "true"),
        ("False. It is true that he left.", None),
    ],
)
def test_claim_follows_helmet_rule(output, verdict):
    for gold in ("true", "false"):
        item = Item("id", "", "A claim.", (gold,), kind="claim")
        assert score(output, item, "helmet")["exact_match"] == (gold == verdict)
