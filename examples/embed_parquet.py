"""Embeds a Parquet file of sentences with MiniLM, on Ray.

pip install ".[cuda,hub]" "ray[data]" "tokenizers>=1"
python examples/embed_parquet.py sentences.parquet embeddings --gpus 1
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

from ketch.ray import Predictor

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256


class Embedder(Predictor):
    """Adds the column `embedding` for the column `text`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(f"hf:{REPOSITORY}/onnx/model.onnx", ["last_hidden_state"], **options)
        tokenizer = Tokenizer.from_pretrained(REPOSITORY)
        tokenizer.truncation, tokenizer.padding = Truncation(max_length=MOST_TOKENS), Padding()
        self.tokenizer = tokenizer.compile()

    def __call__(self, batch: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        encoded = self.tokenizer.encode_batch([text or "" for text in batch["text"].tolist()])
        tokens, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
        rows = super().__call__(
            {**batch, "input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
        )
        sums = (rows.pop("last_hidden_state") * mask[..., None].astype(np.float32)).sum(axis=1)
        return rows | {"embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


def embed(source: Path, destination: Path, actors: int, gpus: float, embedder: type[Embedder] = Embedder) -> None:
    ray.data.read_parquet(str(source), override_num_blocks=4 * actors).map_batches(
        embedder,
        fn_constructor_kwargs={"target": "auto", "precision": "fp16"} if gpus else {"target": "cpu"},
        compute=ray.data.ActorPoolStrategy(size=actors),
        batch_size=64,
        num_gpus=gpus,
    ).write_parquet(str(destination))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a Parquet file or folder with the column `text`")
    parser.add_argument("destination", type=Path, help="the folder to write")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--gpus", type=float, default=0, help="for each actor, such as 0.5; with none, it uses the CPU")
    arguments = parser.parse_args()
    embed(arguments.source.resolve(), arguments.destination.resolve(), arguments.actors, arguments.gpus)
