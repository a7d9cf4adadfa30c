"""The examples' reward: whether a completion begins with the answer."""

import json
import unicodedata
from types import SimpleNamespace

import pytest

from examples.task import Task

CHARACTERS = SimpleNamespace(
    encode=lambda text: list(map(ord, text)),
    decode=lambda ids, **_: "".join(map(chr, ids)),
    eos_token_id=None,
)
COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
RIGHT = [
    ("cat", "cat"),
    ("cat", ' "cat" is'),
    ("cat", "“cat”"),
    ("1", "1. Next"),
    ("1", "1, 2"),
    ("1/2", "1/2."),
    ("東京", "東京です"),
    ("東京", "「東京」です"),
    ("Tokyo", "Tokyoです"),
    ("3", "3個"),
    ("서울", "서울입니다"),
    ("แมว", "แมวครับ"),
    (DECOMPOSED, COMPOSED),
    (COMPOSED, DECOMPOSED + "!"),
]
WRONG = [
    ("cat", ""),
    ("cat", "a cat"),
    ("cat", "cats"),
    ("кот", "котёл"),
    ("cafe", DECOMPOSED),
    ("कम", "कमाल"),
    ("人", "人々"),
    ("三", "三十"),
    ("3", "3万"),
    *(("1", longer) for longer in ["12", "1/2", "1 / 2", "1.5", "1,000", "1:30", "1-2", "1^2", "1e5", "1½"]),
]


@pytest.mark.parametrize(("answer", "completion"), RIGHT + WRONG)
def test_the_reward(tmp_path, answer, completion):
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": prompt, "answer": answer}) for prompt in "ab"))
    rollout = SimpleNamespace(prompt_ids=CHARACTERS.encode("a"), token_ids=CHARACTERS.encode(completion))
    assert Task(path, CHARACTERS, held_out=1).reward(rollout) == ((answer, completion) in RIGHT)
