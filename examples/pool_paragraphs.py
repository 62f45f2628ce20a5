"""Finds the paragraph of a text that best matches a query, by pooling ragged data.

Words are pooled into paragraphs, and their scores into one best word for each, with no padding and
no loop. The text is Python's own reference manual, or the --text file.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch

import torchlot

EMBEDDING_SIZE = 512


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="what happens when a generator is exhausted")
    parser.add_argument("--text", type=Path)
    arguments = parser.parse_args()
    text = (
        arguments.text.read_text(encoding="utf-8-sig")
        if arguments.text
        else "\n".join(topics.values())
    )

    # The query is the last segment.
    paragraphs = [*dict.fromkeys(re.split(r"\n\s*\n", text)), arguments.query]
    words = [split_words(paragraph) for paragraph in paragraphs]
    vocabulary: dict[str, int] = {}
    word_ids = torch.tensor(
        [
            vocabulary.setdefault(word, len(vocabulary))
            for paragraph_words in words
            for word in paragraph_words
        ],
        dtype=torch.int64,
    )
    offsets = torch.tensor([0, *map(len, words)]).cumsum(0)

    # Each word's embedding is a random vector, scaled by its log inverse frequency.
    torch.manual_seed(0)
    inverse_frequency = (len(word_ids) / word_ids.bincount()).log()
    vectors = (torch.randn(len(vocabulary), EMBEDDING_SIZE) * inverse_frequency[:, None])[word_ids]

    pooled = torch.nn.functional.normalize(torchlot.segment_reduce(vectors, offsets, "mean"))
    paragraph_index = int((pooled[:-1] @ pooled[-1]).argmax())
    word_scores = vectors @ pooled[-1]
    word_index = int(torchlot.segment_reduce(word_scores, offsets, "argmax")[paragraph_index])

    print(f"{len(word_ids):,} words in {len(paragraphs) - 1:,} paragraphs")
    print(f"\n{paragraphs[paragraph_index].strip()}")
    if word_index >= 0:
        print(f"\nhighest-scoring word: {list(vocabulary)[word_ids[word_index]]}")


if __name__ == "__main__":
    main()
