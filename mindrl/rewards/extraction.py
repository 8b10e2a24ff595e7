"""Finding the answer in a response."""

import re


def boxed_answers(text: str) -> list[str]:
    found, resume = [], 0
    for opening in re.finditer(r"\\boxed\s*\{", text):
        if opening.start() < resume:
            continue
        depth, resume = 1, len(text)
        for brace in re.compile(r"[{}]").finditer(text, opening.end()):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                found.append(text[opening.end() : brace.start()].strip())
                resume = brace.end()
                break
    return found


def final_answer(response: str) -> str:
    """After any thinking: the last <answer> block, the last box within that, or else all the rest."""
    text = response.rpartition("</think>")[2]
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    return [text, *boxed_answers(text)][-1].strip()
