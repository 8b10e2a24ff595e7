"""Tokenising conversations with their loss masks, beside one `apply_chat_template` of each, which finds no mask."""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path

import transformers

from benchmarks.measure import print_table
from checkpoint_convert.model_files import find_model
from mindrl.config.schema import Data
from mindrl.data.examples import ExampleMaker
from mindrl.data.labelled.row import Conversation, LabelledRow
from mindrl.data.messages import Message
from mindrl.data.tokenizer import Tokenizer

WORDS = ["the", "sum", "of", "two", "numbers", "is", "larger", "than", "their", "difference", "so", "we", "add", "them"]
NO_LIMIT = 1_000_000


def _conversation(turns: int, generator: random.Random) -> list[Message]:
    """Each turn has a question of 60 words and a reply of 160. A word is one token."""
    return [
        {"role": role, "content": " ".join(generator.choices(WORDS, k=words))}
        for _ in range(turns)
        for role, words in (("user", 60), ("assistant", 160))
    ]


def _rate(tokenise: Callable[[list[Message]], object], turns: int, seconds: float) -> float:
    """Conversations per CPU second. Each is new, and the first, which compiles the template, is not counted."""
    generator = random.Random(0)
    tokenise(_conversation(turns, generator))
    rows, spent = 0, 0.0
    while spent < seconds:
        messages = _conversation(turns, generator)
        start = time.process_time()
        tokenise(messages)
        spent += time.process_time() - start
        rows += 1
    return rows / spent


def measure(folder: Path, turns: int, seconds: float) -> list[object]:
    tokenizer = Tokenizer(folder, trust_remote_code=False)
    tokenizer.stop_at_end_of_turn(Data())
    maker = ExampleMaker(tokenizer, Data(), context=NO_LIMIT, vocab_size=NO_LIMIT)

    def count_sequences(messages: list[Message]) -> int:
        replies = list(range(1, len(messages), 2))
        example = maker.fit(LabelledRow("benchmark", [Conversation(messages, replies)]))
        assert example
        return len(example.samples)

    sequences = count_sequences(_conversation(turns, random.Random(1)))
    ours = _rate(count_sequences, turns, seconds)
    theirs = _rate(tokenizer.inner.apply_chat_template, turns, seconds)
    return [turns, sequences, ours, theirs, theirs / ours]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="+", default=[1, 10, 100])
    parser.add_argument("--seconds", type=float, default=3, help="CPU seconds for each figure")
    args = parser.parse_args()
    smollm2 = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    with tempfile.TemporaryDirectory() as qwen3:
        # Qwen3's template has the same turn markers, so it works with SmolLM2's vocabulary.
        tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
        tokenizer.chat_template = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text()
        tokenizer.save_pretrained(qwen3)
        rows = [
            [name, *measure(folder, turns, args.seconds)]
            for name, folder in (("SmolLM2", smollm2), ("Qwen3", Path(qwen3)))
            for turns in args.turns
        ]
    print_table(["template", "turns", "sequences", "rows a second", "apply_chat_template", "time / its time"], rows)


if __name__ == "__main__":
    main()
