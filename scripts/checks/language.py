"""Holds the example `generate` to ONNX Runtime's greedy tokens."""

import json
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from checks.cases import runtime_session
from checks.harness import ROOT, CheckError, Tally, output_of

QUESTION = "What is the capital of France?"
# The question in a user's turn, as SmolLM2's own tokenizer spells it.
SMOLLM2_PROMPT = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]


@dataclass(frozen=True)
class Generated:
    prompt: list[int]
    answer: list[int]
    # Tokens a second.
    rate: float
    device: str


def write_seeded(folder: Path, *options: str) -> None:
    output_of([sys.executable, ROOT / "benchmarks" / "decoder.py", folder, *options])


def generate(example: Path, folder: Path, tokens: int, target: str, timeout_s: float) -> Generated:
    printed = output_of([example, folder, QUESTION, str(tokens), target], timeout_s)
    found = re.search(r"^prompt: (.*)\nanswer: (.*)\n(.*) tokens a second on (.*)\n\Z", printed, re.MULTILINE)
    if found is None:
        raise CheckError(f"the example gave no tokens and rate, but {printed!r}")
    return Generated(json.loads(found[1]), json.loads(found[2]), float(found[3]), found[4])


def check_greedy(folder: Path, generated: Generated, tokens: int) -> None:
    """An answer is the greedy one if each token is the likeliest after those before it, which one run shows."""
    config = json.loads((folder / "genai_config.json").read_text())["model"]
    session, ids = runtime_session(folder / "model.onnx"), np.array([generated.prompt + generated.answer[:-1]])
    empty = np.zeros((1, config["decoder"]["num_key_value_heads"], 0, config["decoder"]["head_size"]), np.float32)
    feed = {port.name: empty for port in session.get_inputs()} | {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    (logits,) = session.run(["logits"], feed)
    expected = logits[0, len(generated.prompt) - 1 :].argmax(axis=1).tolist()
    for position, (token, likeliest) in enumerate(zip(generated.answer, expected, strict=True)):
        if token != likeliest:
            raise CheckError(f"token {position} of the answer is {token}, but ONNX Runtime's is {likeliest}")
    if len(expected) != tokens and expected[-1] != config.get("eos_token_id"):
        raise CheckError(f"the answer stops after {len(expected)} of {tokens} tokens")


def check_smollm2(tally: Tally, example: Path, folder: Path, timeout_s: float, tokens: int = 16) -> None:
    with tally.attempt("smollm2 on cpu"):
        generated = generate(example, folder, tokens, "cpu", timeout_s)
        if generated.prompt != SMOLLM2_PROMPT:
            raise CheckError(f"the prompt is {generated.prompt}, but should be {SMOLLM2_PROMPT}")
        check_greedy(folder, generated, tokens)
        tally.succeed(f"smollm2 on cpu gives ONNX Runtime's {len(generated.answer)} tokens")


def check_on_simulator(tally: Tally, example: Path, timeout_s: float, tokens: int = 8) -> None:
    """Each cache is one buffer on the device, for both its past and its present."""
    with tally.attempt("a small decoder on sim"), tempfile.TemporaryDirectory() as folder:
        write_seeded(Path(folder), "--small")
        check_greedy(Path(folder), generate(example, Path(folder), tokens, "sim", timeout_s), tokens)
        tally.succeed(f"a small decoder on sim gives ONNX Runtime's {tokens} tokens")
