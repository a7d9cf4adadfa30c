"""Problems with a checkable answer: the built-in ones, or a JSON Lines file of {"prompt": ..., "answer": ...}."""

import io
import itertools
import json
import random
import re
import unicodedata
from pathlib import Path
from typing import Any

import rlcore

PROMPTS_HELP = 'JSON Lines of {"prompt": ..., "answer": ...}, instead of the built-in task'
WORDS = "cat dog sun pen cup hat map box key car bed egg fish tree milk door book rain king ship"
QUOTES = "\"'\u201c\u201d\u201e\u2018\u2019«»「『"
# Scripts in which the next word, or a particle, follows without a space. Their letters' Unicode names begin so.
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def built_in_problems() -> dict[str, str]:
    triples = itertools.permutations(WORDS.split(), 3)
    return {f'The second word in "{a} {b} {c}" is "': b for a, b, c in triples}


def read_problems(path: Path) -> dict[str, str]:
    data = path.read_bytes()
    encoding = json.detect_encoding(data)  # knows the byte-order marks of UTF-8 and UTF-16
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        number = data[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {number}: not valid {encoding}; save the file as UTF-8") from None
    problems: dict[str, str] = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line := line.lstrip("\ufeff").strip():
                prompt, answer = read_line(line)
                if problems.setdefault(prompt, answer) != answer:
                    raise ValueError("an earlier line has this prompt with another answer")
        except ValueError as error:
            cause = f"not one JSON object ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(f"{path}, line {number}: {cause}") from None
    if len(problems) < 2:
        raise ValueError(f"{path} needs at least two different prompts, since some are held out")
    return problems


def read_line(line: str) -> tuple[str, str]:
    record = json.loads(line, parse_int=str, parse_float=str)  # a number is compared as it was written
    for key in ("prompt", "answer"):
        if not isinstance(record, dict) or not isinstance(record.get(key), str) or not record[key].strip():
            raise ValueError(f'expected an object whose "{key}" is a text or a number')
    return record["prompt"], record["answer"].strip()


def begins_with(completion: str, answer: str) -> bool:
    completion, answer = (unicodedata.normalize("NFC", text) for text in (completion, answer))
    match = re.match(rf"[\s{QUOTES}]*{re.escape(answer)}", completion)
    return match is not None and not goes_on(answer[-1], completion[match.end() :])


def goes_on(last: str, rest: str) -> bool:
    """Whether `rest` makes a longer word or number of one that ends in the character `last`."""
    if not rest:
        return False
    if unicodedata.category(rest[0]) in ("Mn", "Mc", "Me", "Lm"):  # an accent, a vowel sign or a length mark
        return True
    if last.isnumeric() and rest[0].isnumeric():
        return True
    if last.isdigit() and re.match(r"([^\w\s]| */ *)\d", rest):  # 1.5, 1,000, 1:30, 1/2
        return True
    unspaced = any(unicodedata.name(letter, "").startswith(UNSPACED) for letter in (last, rest[0]))
    return not unspaced and bool(re.match(r"\w", rest))


class Task:
    """The reward is 1 if the completion begins with the answer, quotes and spaces aside."""

    def __init__(self, path: Path | None, tokenizer: Any, held_out: int) -> None:
        problems = list((built_in_problems() if path is None else read_problems(path)).items())
        random.Random(0).shuffle(problems)
        self.tokenizer = tokenizer
        self.answers = {tuple(tokenizer.encode(prompt)): answer for prompt, answer in problems}
        prompts = [list(ids) for ids in self.answers]
        held_out = min(held_out, max(1, len(prompts) // 5))
        self.held_out, self.training = prompts[:held_out], prompts[held_out:]

    def draw(self, key: str) -> list[int]:
        return random.Random(key).choice(self.training)

    def reward(self, rollout: rlcore.Rollout) -> float:
        completion = self.tokenizer.decode(rollout.token_ids, skip_special_tokens=True)
        return float(begins_with(completion, self.answers[tuple(rollout.prompt_ids)]))

    def show(self, rollout: rlcore.Rollout) -> str:
        prompt, completion = map(self.tokenizer.decode, (rollout.prompt_ids, rollout.token_ids))
        return f"  {prompt!r} -> {completion!r} ({'right' if self.reward(rollout) else 'wrong'})"
